"""Distillation: the model learns a frozen teacher's distribution over each target token."""

import torch
from torch import Tensor, nn

import ft_memory
import ft_models
from ft_recipes.batches import MicroBatch
from ft_recipes.config.schema import DistillConfig
from ft_recipes.errors import InputError
from ft_recipes.inputs import Inputs
from ft_recipes.objective import Objective
from ft_recipes.setup import Setup

# Families pad their heads beyond the tokenizer to a multiple of this, each size of model in its own way.
_HEAD_PADDING = 64


def distill(setup: Setup) -> Objective:
    name, settings = setup.config.teacher, setup.config.distill or DistillConfig()
    assert name is not None
    teacher = setup.frozen_model(name, quantize=settings.quantize_teacher is not None)
    architecture = setup.frozen[-1].architecture
    sizes = {architecture.vocab_size, setup.model.config.vocab_size}
    if setup.inputs is None:
        return Distillation(teacher, settings, min(sizes))
    _check_vocabularies(name, architecture.vocab_size, setup.inputs)
    _check_rows(name, architecture, setup.inputs)
    return Distillation(teacher, settings, None if len(sizes) == 1 else setup.inputs.tokenizer.vocab_size)


class Distillation(Objective):
    figures = ("kl", "cross_entropy")

    def __init__(self, teacher: nn.Module, settings: DistillConfig, vocab_size: int | None) -> None:
        self._teacher, self._settings, self._vocab_size = teacher, settings, vocab_size

    def __call__(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        trains = torch.is_grad_enabled()

        # A sharded head is whole only inside its model's forward, so the student runs inside the teacher's.
        def run_student(
            teacher_hidden: Tensor, teacher_weight: Tensor | None, softcap: float | None = None
        ) -> Tensor:
            teacher_softcap = softcap

            def loss(hidden: Tensor, weight: Tensor | None, softcap: float | None = None) -> Tensor:
                sums = ft_memory.linear_distillation(
                    hidden,
                    weight,
                    teacher_hidden,
                    teacher_weight,
                    batch.targets,
                    **self._settings.model_dump(exclude={"quantize_teacher"}),
                    softcap=softcap,
                    teacher_softcap=teacher_softcap,
                    vocab_size=self._vocab_size,
                    compile=self.compile,
                )
                return torch.stack(sums)

            with torch.set_grad_enabled(trains):
                return batch.through(model, loss)

        with torch.no_grad():
            return batch.through(self._teacher, run_student)


def _check_vocabularies(name: str, head_size: int, inputs: Inputs) -> None:
    """The teacher reads the student's ids, so each must mean the same to both."""
    ours, our_head = inputs.tokenizer, inputs.architecture.vocab_size
    theirs = ft_models.load_tokenizer(ft_models.model_folder(name, weights=False))
    padded = head_size % _HEAD_PADDING == our_head % _HEAD_PADDING == 0 and head_size >= ours.vocab_size
    if theirs.vocab_size != ours.vocab_size:
        problem = f"its tokenizer has {theirs.vocab_size} tokens and the student's {ours.vocab_size}"
    elif head_size != our_head and not padded:
        problem = f"its vocab_size is {head_size} and the student's {our_head}"
    else:
        spellings = (
            (index, theirs.decode([index]), ours.decode([index])) for index in range(ours.vocab_size)
        )
        differences = (
            f"token {index} is {their!r} to it and {our!r} to the student"
            for index, their, our in spellings
            if their != our
        )
        problem = next(differences, "")
    if problem:
        raise InputError(
            f"teacher={name} has another vocabulary: {problem}. "
            "Use a teacher with the student's tokenizer, and no added_tokens that it lacks."
        )


def _check_rows(name: str, teacher: ft_models.Architecture, inputs: Inputs) -> None:
    datasets = [data for data in (inputs.train, inputs.val) if data]
    theirs, ours = (getattr(each, "image_tokens", None) for each in (teacher, inputs.architecture))
    if theirs != ours and any(data.has_images for data in datasets):
        raise InputError(
            f"teacher={name} does not turn images into tokens as the student does. "
            "Use a teacher with the same image processor, and no vision.image_size."
        )
    longest, most = max(data.longest for data in datasets), teacher.max_position_embeddings
    if longest > most:
        raise InputError(
            f"teacher={name} takes {most} tokens, and the longest row has {longest}. Set max_seq_len={most}."
        )
