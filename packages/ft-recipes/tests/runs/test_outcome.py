"""What a run says about how it went."""

import logging

import pytest

import ft_recipes
from ft_recipes.settings.warning_log import WarningLog
from ft_recipes.training.stepper import Stepper

HELD_OUT = ["val_fraction=0.2", "report_samples=0", "batch_size=1", "max_steps=3", "run_val_every_n_steps=1"]


@pytest.fixture
def with_losses(train, monkeypatch):
    """A run whose held-out losses are these, from before the first step on."""

    def run(losses, *keys):
        coming = iter(losses)
        monkeypatch.setattr(Stepper, "validate", lambda *_: (next(coming), {}))
        return train(*HELD_OUT, *keys)

    return run


def worse(run):
    return [warning for warning in run.summary["warnings"] if "worse than" in warning]


def test_a_rate_that_does_harm_is_named_in_the_summary_and_the_report(train):
    run = train(*HELD_OUT, "optimizer.lr=3", recipe="full-single")
    (warning,) = worse(run)
    assert f"rose from {run.summary['val_loss_before']:.4f} to {run.summary['val_loss']:.4f}" in warning
    assert "Lower optimizer.lr from 3 to about 2e-05" in warning
    assert warning in (run.folder / "report.html").read_text(encoding="utf-8")


def test_without_held_out_rows_the_training_loss_tells(train):
    (warning,) = worse(train("batch_size=1", "optimizer.lr=3", recipe="full-single"))
    assert "the training loss rose" in warning
    assert not worse(train("batch_size=1", "optimizer.lr=0"))


def test_a_run_that_went_on_too_long_names_its_best_step(with_losses):
    run = with_losses([2.0, 1.0, 1.5, 2.5], "keep_last_n_checkpoints=1")
    assert "1.0000 at step 1" in worse(run)[0]
    best = [run.summary[key] for key in ("best_step", "best_val_loss", "best_checkpoint")]
    assert best == [1, 1.0, str(run.folder / "checkpoints" / "step-1")]


def test_a_result_that_is_no_worse_gets_no_warning(with_losses):
    assert not worse(with_losses([2.0, 1.0, 1.5, 1.9]))
    assert not worse(with_losses([2.0, 1.0, 2.5], "early_stopping_patience=1"))


def test_warnings_from_before_the_run_are_kept_once_and_only_by_their_run(train, base_settings, tmp_path):
    keys = [*base_settings, "max_steps=50", "log_every_n_steps=5", f"output_dir={tmp_path}"]
    run = ft_recipes.Run("lora-single", ft_recipes.load_config("lora_finetune_single_device", None, keys))
    assert train().summary["warnings"] == []
    list(run.train())
    reading, checking = run.summary["warnings"]
    assert "every step is logged" in reading
    assert "max_steps=50" in checking


def test_keeping_a_warning_does_not_hide_it_from_a_program_without_logging(monkeypatch, capsys):
    package = logging.getLogger("ft_recipes")
    monkeypatch.setattr(package, "handlers", [])
    monkeypatch.setattr(package, "propagate", False)
    outer, inner = WarningLog(), WarningLog()
    with outer.listening(), inner.listening():
        logging.getLogger("ft_recipes.runs.run").warning("Mind %s.", "this")
    assert capsys.readouterr().err == "Mind this.\n"
    assert outer.messages == inner.messages == ["Mind this."]
    assert package.handlers == []
