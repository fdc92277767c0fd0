"""SmolVLM and Idefics3: each tile of an image becomes embeddings that replace its tokens in the text."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ft_models.foreign.batching import Rows, padded_rows
from ft_models.foreign.model import Images
from ft_models.foreign.vision import VisionLM


class SmolVLM(VisionLM):
    _caches_images = True

    def _connector_paths(self) -> list[str]:
        return ["model.connector"]

    def blocks(self) -> list[nn.Module]:
        towers = self.network.model
        return [*towers.vision_model.encoder.layers, *towers.text_model.layers]

    def _logits(self, rows: Rows, documents: Sequence[Tensor], images: Images) -> Tensor:
        embeddings = self.get_input_embeddings()(rows.ids)
        if any(images) or self._sharded:
            embeddings = self._with_images(embeddings, rows, documents, images)
        return self.network(inputs_embeds=embeddings, position_ids=rows.positions, use_cache=False).logits

    def _opening(self, ids: Tensor, images: Images) -> dict[str, Tensor]:
        embeddings = self.get_input_embeddings()(ids[None])
        if any(images):
            embeddings = self._with_images(embeddings, padded_rows([ids]), [ids], images)
        return {"inputs_embeds": embeddings}

    def _with_images(
        self, embeddings: Tensor, rows: Rows, documents: Sequence[Tensor], images: Images
    ) -> Tensor:
        towers, settings = self.network.model, self.network.config
        side = settings.vision_config.patch_size * settings.scale_factor
        tiles, wanted = [], []
        for document, paths in zip(documents, images, strict=True):
            own = [tensors["pixel_values"][0] for tensors in self._pixels([paths])]
            tiles += own
            features = sum(len(stack) * (stack.shape[-1] // side) ** 2 for stack in own)
            wanted.append(self._image_places(document, paths, features))
        # A process without images runs the towers on a blank, and uses none of the result.
        pixels = (
            torch.cat(tiles)
            if tiles
            else torch.zeros(1, settings.vision_config.num_channels, 2 * side, 2 * side)
        )
        states = towers.vision_model(pixel_values=pixels.to(embeddings)).last_hidden_state
        places = rows.places[torch.cat(wanted)]
        values = towers.connector(states).flatten(0, 1)[: len(places)].to(embeddings.dtype)
        return embeddings.flatten(0, 1).index_copy(0, places, values).view(embeddings.shape)
