import numpy as np
import pytest
import torch
from PIL import Image

from coteach3d.core.weak_labels.image_model import ImageModel


def save_small_model(directory, dtype):
    """Save a random OWL-ViT whose weights are exact in float16, bfloat16 and float32."""
    import transformers

    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    tokens = ["<|startoftext|>", "<|endoftext|>", "!", "a</w>"]
    config = transformers.OwlViTConfig(
        text_config=sizes | {"vocab_size": len(tokens), "bos_token_id": 0, "eos_token_id": 1},
        vision_config=sizes | {"image_size": 32, "patch_size": 16},
        projection_dim=16,
    )
    torch.manual_seed(0)
    model = transformers.OwlViTForObjectDetection(config).half().bfloat16()
    model.to(dtype).save_pretrained(directory)
    transformers.OwlViTProcessor(
        transformers.OwlViTImageProcessorPil(size={"height": 32, "width": 32}),
        transformers.CLIPTokenizer({token: index for index, token in enumerate(tokens)}, []),
    ).save_pretrained(directory)
    return str(directory)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_directory_gives_the_float32_outputs(tmp_path, dtype):
    def compute_outputs(stored_dtype):
        directory = save_small_model(tmp_path / str(stored_dtype), stored_dtype)
        model = ImageModel(directory, torch.device("cpu"))
        regions = model.detect_regions(Image.new("RGB", (48, 40), "teal"))
        return *regions, model.embed_class_names(["a"])

    for output, expected_output in zip(*map(compute_outputs, (dtype, torch.float32)), strict=True):
        assert np.isfinite(output).all()
        np.testing.assert_array_equal(output, expected_output, strict=True)
