"""Models of the transformers library, with their masks, caches and kinds of attention."""

import copy

import pytest

import numtoolkit as nt

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 50, "intermediate_size": 48}
IDS = torch.arange(3, 27).reshape(2, 12)
PADDED = {"input_ids": IDS, "attention_mask": (IDS < 23).long()}
PICTURE = {"pixel_values": torch.linspace(-40, 40, 768).sin().reshape(1, 3, 16, 16).bfloat16()}
FAMILIES = {
    "llama": (TEXT | {"num_key_value_heads": 1}, {"input_ids": IDS}),
    "mixtral": (TEXT | {"num_key_value_heads": 1, "num_local_experts": 3}, {"input_ids": IDS}),
    "bert": (TEXT, PADDED),
    "gpt2": (SIZES | {"vocab_size": 50}, PADDED),
    "vit": (SIZES | {"intermediate_size": 48, "image_size": 16, "patch_size": 4}, PICTURE),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}, PICTURE),
}


def pair(family):
    """The model has fused attention, and the reference has it written out."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family][0])
    build = transformers.AutoModel.from_config
    reference = build(copy.deepcopy(config), attn_implementation="eager").eval()
    model = build(config, dtype=torch.bfloat16).eval()
    model.load_state_dict(reference.state_dict())
    return model, reference


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_faulty_module_is_blamed(family):
    model, reference = pair(family)
    weighted = [n for n, m in model.named_modules() if getattr(m, "weight", None) is not None]
    name = weighted[len(weighted) // 2]
    model.get_submodule(name).register_forward_hook(lambda module, args, out: out * 1.1)
    located = nt.locate(model, FAMILIES[family][1], reference=reference, seconds=0)
    assert ([culprit.name for culprit in located.culprits], located.unjudged) == ([name], {})


@pytest.mark.filterwarnings("ignore::FutureWarning")  # newer versions call it `cache`
def test_a_step_of_decoding_leaves_the_cache_as_it_was():
    model, reference = pair("llama")
    with torch.no_grad():
        cache = model(IDS).past_key_values
    keys = cache.layers[0].keys
    inputs = {"input_ids": IDS[:, :1], "past_key_values": cache}
    assert not nt.locate(model, inputs, reference=reference).culprits
    model.layers[0].self_attn.scaling *= 300
    located = nt.locate(model, inputs, reference=reference, seconds=0)
    assert [culprit.name for culprit in located.culprits] == ["layers.0.self_attn"]
    assert cache.layers[0].keys is keys


@pytest.mark.filterwarnings("ignore")
def test_a_pretrained_model_with_another_activation():
    try:
        reference = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    model, name = (
        copy.deepcopy(reference).half(),
        "encoder.layer.3.intermediate.intermediate_act_fn",
    )
    model.get_submodule(name).forward = torch.nn.functional.silu
    located = nt.locate(model, {"input_ids": IDS[:1] + 2000}, reference=reference, seconds=0)
    assert [culprit.name for culprit in located.culprits] == [name]
    assert max(located.shares, key=located.shares.get) == name
