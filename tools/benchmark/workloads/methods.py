"""What distillation, QAT and DPO do to real weights, each in a short run.

distill: held-out KL to the teacher, against plain fine-tuning on the same rows.
qat: held-out loss once converted, against the same fine-tune quantised afterwards.
dpo: the reward margin, on the pairs that were trained on and on held-out ones.

Each saved result is loaded again and scored from its whole logits, without the fused losses.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ft_models
import ft_peft
from ft_recipes.data import DatasetConfig, Example, load_data
from tools.benchmark.harness.machine import describe_hardware, versions
from tools.benchmark.harness.options import MODEL, benchmark_parser, save_json
from tools.benchmark.harness.public_data import read_pairs, split_e2e
from tools.benchmark.harness.rows import write_rows
from tools.benchmark.harness.runs import finish, ft_command, start

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
BETA = 0.1
PAIR_CHARACTERS = 1800
Figures = dict[str, float]


class Experiments:
    def __init__(self, model: str, teacher: str, data: Path, rows: int, folder: Path) -> None:
        self._model, self._teacher, self._data, self._rows, self._folder = model, teacher, data, rows, folder

    def distill(self) -> Figures:
        train, held_out = self._restaurants()
        settings = [f"dataset.path={train}", "optimizer.lr=1e-3", "batch_size=4"]
        plain = self._train("lora-single", *settings)
        distilled = self._train("distill-single", *settings, f"teacher={self._teacher}")
        teacher = log_probs(self._load(name=self._teacher), held_out)
        figures = {}
        for name, run in (("before", None), ("plain fine-tuning", plain), ("distillation", distilled)):
            student = log_probs(self._load(run), held_out)
            figures[f"Held-out KL, {name}"] = F.kl_div(
                student, teacher, log_target=True, reduction="batchmean"
            ).item()
            figures[f"Held-out loss, {name}"] = mean_loss(student, held_out)
        return figures

    def qat(self) -> Figures:
        train, held_out = self._restaurants()
        settings = [f"dataset.path={train}", "optimizer.lr=1e-4", "batch_size=4"]
        plain, aware = (self._train(recipe, *settings) for recipe in ("full-single", "qat-single"))
        tuned = self._load(name=plain / "model")
        losses = {"fine-tuned, not quantised": mean_loss(log_probs(tuned, held_out), held_out)}
        ft_peft.prepare_qat(tuned)
        ft_peft.save_quantized(tuned, plain / "model")
        for name, folder in (
            ("fine-tuned, then quantised", plain / "model"),
            ("QAT, converted", aware / "quantized"),
        ):
            model = ft_models.build_model(ft_models.read_config(folder), torch.float32)
            ft_peft.load_quantized(model, folder)
            losses[name] = mean_loss(log_probs(model, held_out), held_out)
        return {f"Held-out loss, {name}": loss for name, loss in losses.items()}

    def dpo(self) -> Figures:
        pairs, count = read_pairs(self._data / "preferences.json", PAIR_CHARACTERS), self._rows // 3
        train = write_rows(self._folder / "pairs.jsonl", pairs[:count])
        held_out = write_rows(self._folder / "held-out-pairs.jsonl", pairs[count : 2 * count])
        run = self._train(
            "dpo-single", f"dataset.path={train}", "optimizer.lr=1e-4", "batch_size=2", f"dpo.beta={BETA}"
        )
        model, figures = self._load(run), {}
        for name, path in (("trained on", train), ("held out", held_out)):
            margins = torch.tensor([margin(model, pair) for pair in self._read(path, pairs=True)])
            label = f"{len(margins)} pairs {name}"
            figures[f"Reward margin, {label}"] = margins.mean().item()
            figures[f"Its standard error, {label}"] = margins.std().item() / len(margins) ** 0.5
            figures[f"Reward accuracy, {label}"] = (margins > 0).float().mean().item()
        return figures

    def _restaurants(self) -> tuple[Path, list[Example]]:
        """Rows spread evenly over each part of the file, and a third as many held out."""
        paths = []
        for part, count in zip(split_e2e(self._data / "e2e.csv"), (self._rows, self._rows // 3), strict=True):
            chosen = [part[index * len(part) // count] for index in range(count)]
            paths.append(write_rows(self._folder / f"restaurants-{count}.jsonl", chosen))
        return paths[0], [example for (example,) in self._read(paths[1])]

    def _read(self, path: Path, pairs: bool = False) -> list[list[Example]]:
        tokenizer = ft_models.load_tokenizer(ft_models.model_folder(self._model))
        sets = [DatasetConfig(path=str(path))]
        return list(
            load_data(
                sets, [], tokenizer=tokenizer, max_seq_len=4096, val_fraction=None, seed=0, pairs=pairs
            )[0]
        )

    def _train(self, recipe: str, *settings: str) -> Path:
        common = [f"model={self._model}", "lr_scheduler.name=linear", "report_samples=0"]
        finish(start(ft_command(recipe, *common, *settings), self._folder / recipe), self._folder / recipe)
        return self._folder / recipe

    def _load(self, run: Path | None = None, name: str | Path | None = None) -> nn.Module:
        model = ft_models.load_model(name or self._model, dtype=torch.float32)
        if run:
            ft_peft.load_adapter(model, run / "adapter")
        return model


def _targets(examples: Iterable[Example]) -> Tensor:
    """The token to predict from each of the examples' ids but their last."""
    return torch.cat([torch.from_numpy(example.labels[1:]) for example in examples])


@torch.no_grad()
def log_probs(model: nn.Module, examples: list[Example]) -> Tensor:
    """Over the vocabulary, at each position that has a target."""
    ids = torch.cat([torch.from_numpy(example.ids[:-1]) for example in examples])
    scored = _targets(examples) >= 0
    logits = model(ids, [len(example.ids) - 1 for example in examples], lambda x, head: x[scored] @ head.T)
    return logits.log_softmax(1)


def mean_loss(predicted: Tensor, examples: list[Example]) -> float:
    targets = _targets(examples)
    return F.nll_loss(predicted, targets[targets >= 0]).item()


def margin(model: nn.Module, pair: list[Example]) -> float:
    with ft_peft.adapters_off(model):
        reference = log_probs(model, pair)
    targets = _targets(pair)
    gains = (log_probs(model, pair) - reference).gather(1, targets[targets >= 0, None])
    chosen = int((_targets(pair[:1]) >= 0).sum())
    return BETA * (gains[:chosen].sum() - gains[chosen:].sum()).item()


def main() -> None:
    parser = benchmark_parser(__doc__, ["distill", "qat", "dpo"])
    parser.add_argument("--data", type=Path, required=True, help="a folder with e2e.csv and preferences.json")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--teacher", default=TEACHER)
    parser.add_argument(
        "--rows", type=int, default=48, help="E2E rows to train on; DPO gets a third as many pairs"
    )
    args = parser.parse_args()

    print(
        f"## Methods on {args.model}\n\n{describe_hardware()}.\n\n| Method | Measure | Value |\n|---|---|--:|"
    )
    results = {}
    for method in args.only:
        with tempfile.TemporaryDirectory() as folder:
            experiments = Experiments(args.model, args.teacher, args.data, args.rows, Path(folder))
            results[method] = getattr(experiments, method)()
        for measure, value in results[method].items():
            print(f"| {method} | {measure} | {value:.4f} |", flush=True)
    save_json(args.json, {"versions": versions(), "results": results})


if __name__ == "__main__":
    main()
