"""Each attention implementation on plain, padded and packed rows: what it is given, and what that costs the host."""

import contextlib
import functools
import itertools
import threading
from unittest import mock

import pytest
import torch
from flash_kernel import flash_attention_2
from host_syncs import host_syncs
from torch.nn import functional
from toy_models import FAMILIES, MODERN, config_of
from transformers import AutoModelForCausalLM, masking_utils

import ds_pipeline_data as dpd
from ds_pipeline_data import upstream
from ds_pipeline_data.models import model_config, split_model
from ds_pipeline_data.models.split.layers import tied_head
from ds_pipeline_data.models.weights.filling import assign_weights

FLASH = "flash_attention_2"
LENGTH = 12
# The lengths of each row's documents. The rest of a row is padding.
FULL = [[12], [12]]
PADDED = [[11], [4]]
PACKED = [[5, 1, 6], [2, 7]]
ONE_READ = ["cpu in _edges_on_host", "numpy in _edges_on_host"]
HYBRID = {
    **MODERN,
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
SETTINGS = {
    "qwen3_5_text": HYBRID,
    "qwen3_next": {**HYBRID, "router_aux_loss_coef": 0, "mlp_only_layers": [0, 1, 2]},
    # With a padding token, GPT-2 looks for it among the inputs.
    "gpt2": {"pad_token_id": 0},
    "gemma2": {**MODERN, "head_dim": 8, "sliding_window": 3, "attn_logit_softcapping": 0.5},
}
WITH_FLASH = ["gpt2", "llama", "qwen3", "mistral", "gpt_neox", "gemma2", "gemma3_text", "phi"]


def config_for(family):
    return config_of(family, **SETTINGS.get(family, {}))


@functools.cache
def whole_model(family):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config_for(family), attn_implementation="eager").eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    return model


def rows_of(documents):
    """Tokens, positions and labels, laid out as a corpus's rows are."""
    tokens = torch.randint(2, 257, (len(documents), LENGTH), generator=torch.Generator().manual_seed(1))
    positions = torch.zeros_like(tokens)
    for row, lengths in zip(positions, documents, strict=True):
        row[: sum(lengths)] = torch.cat([torch.arange(length) for length in lengths])
    return tokens, positions, tokens.where(positions > 0, -100)


def each_document_alone(family, documents):
    """transformers' summed loss, and its gradients by name, with no packing and no padding."""
    model = whole_model(family)
    total = 0
    for row, lengths in zip(rows_of(documents)[0], documents, strict=True):
        for document in row[: sum(lengths)].split(lengths):
            logits = model(document[None], use_cache=False).logits[0]
            total = total + functional.cross_entropy(logits[:-1], document[1:], reduction="sum")
    names, parameters = zip(*model.named_parameters(), strict=True)
    return total, dict(zip(names, torch.autograd.grad(total, parameters), strict=True))


class Layers:
    """All of a split model's layers in this process, with the whole model's weights."""

    def __init__(self, family, **options):
        self.split = split_model(config_for(family), **options)
        weights = whole_model(family).state_dict()
        fill = functools.partial(assign_weights, tensor_for=lambda name: weights[name].clone())
        self.layers = [self.split.build(plan, fill).eval() for plan in self.split.plans]
        self.steps = list(self.layers)
        if self.split.skeleton.tied:
            self.layers.pop()
            self.steps[-1] = functools.partial(tied_head, self.layers[0])

    def loss(self, inputs, labels):
        for step in self.steps:
            inputs = step(inputs)
        return dpd.causal_lm_loss(inputs, (labels, torch.ones(())))

    def train_on(self, documents, with_positions=True):
        """The loss, the gradients, and the host syncs of one micro-batch."""
        tokens, positions, labels = rows_of(documents)
        weights = {name: weight for layer in self.layers for name, weight in layer.weights().items()}
        with host_syncs() as syncs:
            loss = self.loss((tokens, positions) if with_positions else tokens, labels)
            gradients = torch.autograd.grad(loss, list(weights.values()))
        return loss, dict(zip(weights, gradients, strict=True)), syncs


def assert_trains_like_transformers(layers, family, documents, **options):
    """Returns the host syncs."""
    loss, gradients, syncs = layers.train_on(documents, **options)
    torch.testing.assert_close((loss, gradients), each_document_alone(family, documents), atol=2e-4, rtol=1e-4)
    return syncs


def assert_trains_like_transformers_without_a_sync(layers, family, documents, **options):
    assert assert_trains_like_transformers(layers, family, documents, **options) == []


@contextlib.contextmanager
def masks_given_to_sdpa():
    """Yields a list that gets, for each call, whether it had a mask."""
    with mock.patch.object(
        functional, "scaled_dot_product_attention", wraps=functional.scaled_dot_product_attention
    ) as attention:
        has_mask = []
        yield has_mask
    has_mask += [call.kwargs["attn_mask"] is not None for call in attention.call_args_list]


def test_the_count_of_syncs_sees_every_kind_and_those_of_transformers():
    values = torch.arange(3)
    for read in [
        values[0].item,
        values.tolist,
        values.cpu,
        values.nonzero,
        lambda: bool(values.all()),
        lambda: values[values > 0],
        lambda: torch.equal(values, values),
        lambda: torch.tensor(1, device=values.device),
        lambda: whole_model("llama")(values[None], use_cache=False),
    ]:
        with host_syncs() as syncs:
            read()
        assert syncs


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_of_one_document_need_no_sync_in_any_family(family):
    layers = Layers(family, documents_per_row=1)
    assert_trains_like_transformers_without_a_sync(layers, family, PADDED)


@pytest.mark.parametrize(
    ("family", "has_mask"), [("llama", [False] * 3), ("gpt2", [False] * 3), ("gemma3_text", [True, False, True])]
)
def test_rows_of_one_document_get_a_mask_only_for_a_sliding_window(family, has_mask):
    declared, undeclared = Layers(family, documents_per_row=1), Layers(family)
    with masks_given_to_sdpa() as found:
        for documents in (FULL, PADDED):
            declared.train_on(documents)
            undeclared.train_on(documents)
            assert_trains_like_transformers_without_a_sync(undeclared, family, documents, with_positions=False)
    assert found == has_mask * 6


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_packed_rows_get_a_mask_without_a_sync(family, attention):
    layers = Layers(family, packed=True, attention=attention)
    with masks_given_to_sdpa() as found:
        for documents in (PACKED, PADDED):
            assert_trains_like_transformers_without_a_sync(layers, family, documents)
    assert found == ([True] * 6 if attention == "sdpa" else [])


@pytest.mark.parametrize("family", WITH_FLASH)
def test_packed_rows_reach_flash_attention_as_exact_edges(family):
    with flash_attention_2() as calls:
        layers = Layers(family, documents_per_row=9, attention=FLASH)
        assert calls == [], "the trial ran the kernel"
        assert assert_trains_like_transformers(layers, family, PACKED) == ONE_READ
    # The padding belongs to the last document.
    assert calls == [[0, 5, 6, 12, 14, 24]] * 3


@pytest.mark.parametrize(("options", "syncs"), [({"documents_per_row": 1}, []), ({"packed": True}, ONE_READ)])
def test_rows_of_one_document_get_the_plain_flash_kernel(options, syncs):
    with flash_attention_2() as calls:
        layers = Layers("mistral", attention=FLASH, **options)
        # transformers inspects the positions of a lone row.
        for documents in (PADDED, PADDED[1:], FULL[1:]):
            assert assert_trains_like_transformers(layers, "mistral", documents) == syncs
        assert_trains_like_transformers_without_a_sync(layers, "mistral", FULL[1:], with_positions=False)
    assert calls == [None] * 12


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_a_family_with_linear_attention_trains_unpacked_rows_with_flash_attention(family):
    with flash_attention_2() as calls:
        layers = Layers(family, attention=FLASH)
        for documents in (PADDED, PADDED[1:]):
            assert_trains_like_transformers(layers, family, documents)
        assert calls == [None] * 2
        with pytest.raises(dpd.DataError, match="packed documents would attend to each other"):
            split_model(config_for(family), packed=True, attention=FLASH)


@pytest.mark.parametrize("options", [{}, {"attention": FLASH, "packed": True}], ids=["sdpa", "flash"])
def test_positions_of_which_too_little_is_known_are_read_once(options):
    with flash_attention_2() as calls:
        assert assert_trains_like_transformers(Layers("llama", **options), "llama", PACKED) == ONE_READ
    assert calls == ([[0, 5, 6, 12, 14, 24]] * 3 if options else [])


def test_rows_that_are_padded_on_the_left_are_still_kept_from_their_padding():
    tokens = rows_of(FULL)[0]
    positions = (torch.arange(LENGTH) - 4).clamp(0).repeat(2, 1)
    expected = whole_model("llama")(tokens[:, 4:], labels=tokens[:, 4:]).loss * 14
    torch.testing.assert_close(Layers("llama").loss((tokens, positions), tokens.where(positions > 0, -100)), expected)


@pytest.mark.parametrize("most", [1, 2])
def test_a_row_with_more_documents_than_was_said_fails(most):
    with pytest.raises(RuntimeError, match=f"start more than {most} documents.*larger documents_per_row"):
        Layers("llama", documents_per_row=most).train_on(PACKED)


def test_flex_attention_gets_one_block_mask_for_each_kind_of_layer():
    # Compiling takes a minute and a compiler, and changes no result.
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        with mock.patch.object(masking_utils, "create_block_mask", wraps=masking_utils.create_block_mask) as making:
            layers = Layers("gemma3_text", packed=True, attention="flex_attention")
            tokens, positions, labels = rows_of(PACKED)
            loss = layers.loss((tokens, positions), labels)
    torch.testing.assert_close(loss, each_document_alone("gemma3_text", PACKED)[0])
    assert making.call_count == 2


def test_the_configs_own_choice_is_the_default_and_stays_as_it_is():
    config = config_of("llama")
    assert [split_model(config, attention=name).attention for name in ("eager", None)] == ["eager", "sdpa"]
    with flash_attention_2() as calls:
        assert split_model(config_of("llama", attn_implementation=FLASH)).attention == FLASH
    assert calls == []


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"attention": "flash_attention2"}, "'flash_attention2'.*nearest is flash_attention_2.*sdpa"),
        ("llama", {"attention": ""}, "model.attention is ''"),
        ("llama", {"attention": "paged|eager"}, "has no masks for"),
        ("llama", {"attention": "team/other-kernel"}, "has no masks for"),
        ("bloom", {"attention": "sdpa"}, "'sdpa', which transformers doesn't have for bloom"),
        ("bloom", {"attention": FLASH}, "doesn't have for bloom"),
        ("falcon", {"attention": FLASH, "packed": True}, "falcon.*with flash attention, packed documents would attend"),
        ("llama", {"documents_per_row": 0}, "documents_per_row=0 must be a whole number, 1 or more"),
    ],
)
def test_an_implementation_that_cannot_serve_is_refused_by_name(family, options, message):
    with flash_attention_2(), pytest.raises(dpd.DataError, match=message):
        split_model(config_of(family), **options)


def test_a_family_whose_window_is_only_in_its_mask_is_refused_flash_attention():
    from transformers.models.mistral.modeling_mistral import MistralAttention

    forward = MistralAttention.forward

    def forgetful(self, *arguments, **keywords):
        with mock.patch.object(self.config, "sliding_window", None):
            return forward(self, *arguments, **keywords)

    with flash_attention_2(), mock.patch.object(MistralAttention, "forward", forgetful):
        split_model(config_of("mistral"))
        with pytest.raises(dpd.DataError, match="flash attention wouldn't be told all that its masks say"):
            split_model(config_of("mistral"), attention=FLASH)


def test_transformers_is_told_of_packing_only_in_this_thread_and_only_meanwhile():
    config = model_config(None, {"model_type": "llama", "attn_implementation": "sdpa"})
    found = []

    def make_mask(documents):
        positions = rows_of(documents)[1]
        found.append(masking_utils.create_causal_mask(config, torch.zeros(2, LENGTH, 1), None, None, positions))

    for is_packed, documents in itertools.product((False, True), (PACKED, FULL)):
        with upstream.packing_known(is_packed):
            make_mask(documents)
    with upstream.packing_known(False):
        other = threading.Thread(target=make_mask, args=(PACKED,))
        other.start()
        other.join()
    make_mask(PACKED)
    assert [mask is not None for mask in found] == [False, False, True, True, True, True]
    assert torch.equal(found[2], found[5])
