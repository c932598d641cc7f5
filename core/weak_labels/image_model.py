"""An OWL-ViT or OWLv2 open-vocabulary 2D detector, loaded with transformers (extra `2d`)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from PIL.Image import Image
from torch.nn import functional

from coteach3d.core.errors import UnavailableError

PADS_TO_SQUARE_BY_MODEL_TYPE = {"owlvit": False, "owlv2": True}
PROMPT_TEMPLATES = ("a photo of a {}", "a photo of the {}", "a {} in a room", "a {}")
MODEL_LOAD_REMEDY = (
    "Set COTEACH3D_IMAGE_MODEL to the hub name or the directory of an OWL-ViT or OWLv2."
)


class ImageRegions(NamedTuple):
    """The class-independent output of the model for one image."""

    xyxy: ndarray  # [R, 4] pixels
    features: ndarray  # [R, F] float16, of unit length
    logit_shift: ndarray  # [R]
    logit_scale: ndarray  # [R]

    def compute_scores(self, text_embeddings: ndarray) -> ndarray:
        """Return [R, C] sigmoid scores for `text_embeddings` [C, F]."""
        similarity = self.features.astype(np.float32) @ text_embeddings.T
        logits = (similarity + self.logit_shift[:, None]) * self.logit_scale[:, None]
        return 0.5 + 0.5 * np.tanh(logits / 2)


class ImageModel:
    def __init__(self, name_or_path: str, device: torch.device) -> None:
        """Load `name_or_path`, a Hugging Face hub name or a directory, onto `device`."""
        try:
            import transformers
        except ImportError as error:
            raise UnavailableError(
                "detection by class name needs transformers, which the worker cannot import",
                remedy="Run `pip install '.[2d]'`, or provide `boxes_2d` for every view.",
            ) from error
        try:
            config = transformers.AutoConfig.from_pretrained(name_or_path, trust_remote_code=False)
            if config.model_type not in PADS_TO_SQUARE_BY_MODEL_TYPE:
                raise ValueError(
                    f"model_type is {config.model_type}; "
                    f"expected {' or '.join(PADS_TO_SQUARE_BY_MODEL_TYPE)}"
                )
            self._processor = transformers.AutoProcessor.from_pretrained(name_or_path)
            model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(
                name_or_path,
                dtype=torch.float32,  # the default is the dtype of the stored weights
            )
        except (OSError, ValueError) as error:
            cause = f"the image model {name_or_path} cannot be loaded: {str(error).splitlines()[0]}"
            raise UnavailableError(cause.rstrip("."), remedy=MODEL_LOAD_REMEDY) from error
        self._model = model.to(device).eval()
        self._device = device
        self._pads_to_square = PADS_TO_SQUARE_BY_MODEL_TYPE[config.model_type]
        self._backbone = getattr(model, config.model_type)
        # bfloat16 is twice as fast on a CPU with AVX-512 BF16, and many times slower without it.
        self._use_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()

    @torch.inference_mode()
    def embed_class_names(self, class_names: Sequence[str]) -> ndarray:
        """Return [C, F] unit-length embeddings of `class_names`, averaged over PROMPT_TEMPLATES."""
        prompts = [
            template.format(name.replace("_", " "))
            for name in class_names
            for template in PROMPT_TEMPLATES
        ]
        tokens = self._processor.tokenizer(
            prompts,
            padding="max_length",
            truncation=True,
            max_length=self._model.config.text_config.max_position_embeddings,
            return_tensors="pt",
        )
        pooled_output = self._backbone.text_model(**tokens.to(self._device)).pooler_output
        embeddings = functional.normalize(self._backbone.text_projection(pooled_output), dim=-1)
        class_embeddings = embeddings.unflatten(0, (len(class_names), -1)).mean(1)
        return functional.normalize(class_embeddings).cpu().numpy()

    @torch.inference_mode()
    def detect_regions(self, image: Image) -> ImageRegions:
        pixels = self._processor.image_processor(images=image, return_tensors="pt").pixel_values
        with torch.autocast("cpu", torch.bfloat16, enabled=self._use_bfloat16):
            feature_map = self._model.image_embedder(pixels.to(self._device))[0].float()
        patch_features = feature_map.flatten(1, 2)
        class_head = self._model.class_head
        normalised_boxes = self._model.box_predictor(patch_features, feature_map)[0].cpu().numpy()
        centers, sizes = normalised_boxes.reshape(-1, 2, 2).transpose(1, 0, 2)
        extent = np.full(2, max(image.size)) if self._pads_to_square else np.array(image.size)
        corners = [((centers + sign * sizes / 2) * extent).clip(0, image.size) for sign in (-1, 1)]
        return ImageRegions(
            np.hstack(corners).astype(np.float32),
            functional.normalize(class_head.dense0(patch_features[0])).half().cpu().numpy(),
            class_head.logit_shift(patch_features)[0, :, 0].cpu().numpy(),
            functional.elu(class_head.logit_scale(patch_features))[0, :, 0].cpu().numpy() + 1,
        )
