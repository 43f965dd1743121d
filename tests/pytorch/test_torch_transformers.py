"""`fuse_head` on tiny models of Transformers, beside the same models without it."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch_cases import everywhere
from torch_cases import fresh_compiler as fresh_compiler
from torch_cases import logits_made as logits_made

import numbasoftmax.torch as nst

transformers = pytest.importorskip("transformers")
thorough = pytest.mark.thorough

CLASSES = 101
SMALL = {"vocab_size": CLASSES, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16}
SMALL |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
DECODER = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 48}

# Each architecture, with the settings that make its head's steps matter.
ARCHITECTURES = {
    "bart": DECODER,
    "bert": {"is_decoder": True},
    "biogpt": {},
    "bloom": {},
    "codegen": {"rotary_dim": 4, "num_attention_heads": 4},
    "cohere": {"logit_scale": 3.0},
    "falcon": {"head_dim": None},
    "gemma": {},
    "gemma2": {"final_logit_softcapping": 0.05},
    "gemma3_text": {"final_logit_softcapping": 0.05},
    "glm4": {},
    "gpt2": {},
    "gpt_bigcode": {},
    "gpt_neo": {"attention_types": [[["global"], 1]]},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 4},
    "granite": {"logits_scaling": 3.0},
    "llama": {},
    "mamba": {},
    "mistral": {},
    "mixtral": {"output_router_logits": True},
    "mpt": {},
    "olmo2": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "phi": {},
    "phi3": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "stablelm": {},
    "starcoder2": {},
    "xlm-roberta": {"is_decoder": True},
}


def tiny(name, device="cpu"):
    settings = {k: v for k, v in (SMALL | ARCHITECTURES[name]).items() if v is not None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def both(name, device="cpu"):
    return nst.fuse_head(copy.deepcopy(stock := tiny(name, device))), stock


def batch(device="cpu"):
    ids = torch.randint(3, CLASSES, (2, 9), generator=torch.Generator().manual_seed(0)).to(device)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}


def step(model, **more):
    output = model(**batch(model.device), **more)
    output.loss.backward()
    return output, [output.loss, *(x.grad for x in model.parameters())]


@everywhere
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_keeps_its_loss_gradients_and_logits(device, name, logits_made):
    (ours, got), (theirs, expected) = map(step, both(name, device.place))
    torch.testing.assert_close(got, expected)
    assert not logits_made
    torch.testing.assert_close(ours.logits, theirs.logits)


@everywhere
@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_autocast_checkpoints_accumulation_and_a_frozen_head(device, name, logits_made):
    found = []
    for model in both(name, device.place):
        model.train().gradient_checkpointing_enable()
        model.lm_head.requires_grad_(name == "gpt2")
        torch.manual_seed(0)
        for _ in range(2):
            with torch.autocast(device.place, torch.bfloat16):
                loss = model(**batch(device.place), num_items_in_batch=torch.tensor(30)).loss
            loss.backward()
        found.append([loss, *(x.grad for x in model.parameters())])
    torch.testing.assert_close(*found, rtol=0.03, atol=0.01)
    assert not logits_made


@everywhere
@pytest.mark.parametrize(
    ("name", "backend"),
    [("gemma2", "aot_eager"), pytest.param("llama", "inductor", marks=thorough)],
)
def test_a_compiled_model_stays_lazy(device, name, backend):
    fused, stock = both(name, device.place)
    fused.compile(fullgraph=True, backend=backend)
    (ours, got), (theirs, expected) = (step(each, use_cache=False) for each in (fused, stock))
    torch.testing.assert_close(got, expected)
    assert isinstance(ours.logits, nst.Logits)
    torch.testing.assert_close(ours.logits, theirs.logits)


@everywhere
def test_one_model_distils_into_another(device, logits_made):
    found, ids = [], batch(device.place)["input_ids"]
    for student, teacher in zip(
        both("llama", device.place), both("granite", device.place), strict=True
    ):
        with torch.no_grad():
            targets = teacher(ids).logits
        nst.kl_divergence(targets[:, :-1], student(ids).logits[:, :-1]).mean().backward()
        found.append([x.grad for x in student.parameters()])
    torch.testing.assert_close(*found)
    assert not logits_made


@everywhere
def test_it_generates_the_same_tokens_and_our_filters_go_in_with_one_line(device):
    fused, stock = both("gpt2", device.place)
    ids = batch(device.place)["input_ids"]

    def generate(model, **options):
        torch.manual_seed(0)
        return model.generate(ids, max_new_tokens=6, do_sample=True, top_k=0, **options)

    ours = [lambda ids, scores: nst.log_softmax(scores, temperature=0.05, top_p=0.6)]
    expected = generate(stock, temperature=0.05, top_p=0.6)
    assert torch.equal(generate(fused, logits_processor=ours), expected)
    assert not torch.equal(generate(fused), expected)


class OwnLinear(torch.nn.Linear):
    pass


@pytest.mark.parametrize("kind", [torch.nn.Linear, OwnLinear])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_cpu_its_state_is_as_before_and_a_copy_has_its_own_head(kind, copied):
    fused, stock = tiny("llama"), tiny("llama")
    fused.lm_head.__class__ = kind
    other = copied(nst.fuse_head(nst.fuse_head(fused)))
    torch.nn.init.zeros_(other.lm_head.weight)
    torch.testing.assert_close(fused.state_dict(), stock.state_dict())
    logits = other(**batch()).logits
    assert isinstance(other.lm_head, kind) and isinstance(logits, nst.Logits) and not logits.any()


def test_cpu_a_weight_with_a_product_of_its_own_keeps_it():
    class Halved(torch.Tensor):  # as a quantized weight has a scale
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            y = super().__torch_function__(function, types, args, kwargs)
            return y.as_subclass(torch.Tensor) / 2 if function is torch.nn.functional.linear else y

    for model in (models := both("llama")):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.data.as_subclass(Halved))
    torch.testing.assert_close(*(model(**batch()).loss for model in models))


def test_cpu_adapters_work_but_not_on_the_head(logits_made):
    peft = pytest.importorskip("peft")

    def adapted(*layers):
        config = peft.LoraConfig(target_modules=list(layers), init_lora_weights=False)
        return peft.get_peft_model(tiny("llama"), config)

    torch.testing.assert_close(
        step(nst.fuse_head(adapted("q_proj")))[1], step(adapted("q_proj"))[1]
    )
    assert not logits_made
    with pytest.raises(TypeError, match="adapter"):
        nst.fuse_head(adapted("lm_head"))
    with pytest.raises(ValueError, match="no head"):
        nst.fuse_head(tiny("llama").model)
    with pytest.raises(TypeError, match="get_output_embeddings"):
        nst.fuse_head(torch.nn.Linear(2, 2))


def history(model, folder, rows, **options):
    """The loss and the gradient's norm at each of three steps of `Trainer`, which then saves."""
    options |= {"max_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 2}
    options |= {"gradient_accumulation_steps": 2, "save_strategy": "no", "report_to": []}
    arguments = transformers.TrainingArguments(folder, dataloader_pin_memory=False, **options)
    data = [{"input_ids": row, "labels": row.masked_fill(row % 7 == 0, -100)} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    trainer.save_model()
    return torch.tensor([[log["loss"], log["grad_norm"]] for log in trainer.state.log_history[:3]])


def test_trainer_follows_the_stock_model_in_mixed_precision(tmp_path, logits_made):
    rows = torch.randint(3, CLASSES, (12, 9), generator=torch.Generator().manual_seed(0))
    options = {"bf16": True, "use_cpu": not torch.cuda.is_available()}
    found = [history(model, tmp_path, rows, **options) for model in both("gpt2")]
    torch.testing.assert_close(*found, rtol=0.01, atol=0)
    assert not logits_made


LOADS_WITHOUT_US = """
import sys, torch, transformers
sys.modules["numbasoftmax"] = None
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(model(ids := torch.arange(100, 108)[None], labels=ids).loss.item())
"""


@thorough
def test_cpu_distilgpt2_trains_as_it_did_and_loads_without_this_package(tmp_path, logits_made):
    name, text = "distilbert/distilgpt2", nst.Logits.__doc__ + nst.fuse_head.__doc__ + __doc__
    try:
        ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    except OSError:
        pytest.skip("needs to download distilgpt2")
    rows, found = ids[0, :96].view(12, 8), []
    for change in lambda model: model, nst.fuse_head:
        model = change(transformers.AutoModelForCausalLM.from_pretrained(name))
        found.append(history(model, tmp_path, rows, use_cpu=True))
    torch.testing.assert_close(*found, rtol=1e-4, atol=0)
    assert not logits_made
    printed = subprocess.check_output([sys.executable, "-c", LOADS_WITHOUT_US, tmp_path], text=True)
    loss = model.eval()(ids := torch.arange(100, 108)[None], labels=ids).loss
    assert float(printed) == pytest.approx(loss.item(), rel=1e-5)
