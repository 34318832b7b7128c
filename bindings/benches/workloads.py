"""Three PyTorch programs with random weights and inputs. Each pass sees the same data."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch

# A pass yields one tensor for each step: its loss, or its tokens.
Pass = Callable[[], Iterator[Any]]

# Those of traces/gpt2-train.csv.gz. Their order matters: PyTorch's default allocator needs new
# segments for each batch that is longer than all before it.
LENGTHS = [522, 904, 558, 169, 393, 651, 625, 542, 930, 977, 438, 616, 494, 725]


def _training(model: Any, losses: Pass) -> Pass:
    optimiser = torch.optim.AdamW(model.parameters())

    def one_pass() -> Iterator[Any]:
        torch.manual_seed(1)
        for loss in losses():
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            yield loss.detach()

    return one_pass


def gpt2_train(lengths: list[int], layers: int = 12) -> Pass:
    """GPT-2: a step of AdamW in mixed precision for each length, on a batch of 8."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=layers)
    with torch.device("cuda"):
        model = GPT2LMHeadModel(config)

    def losses() -> Iterator[Any]:
        for length in lengths:
            text = torch.randint(config.vocab_size, (8, length), device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(text, labels=text).loss
            yield loss

    return _training(model, losses)


def resnet50_train() -> Pass:
    """ResNet-50, 8 steps of AdamW in mixed precision, on batches of 64 images of 224 by 224."""
    from torchvision.models import resnet50

    with torch.device("cuda"):
        model = resnet50()

    def losses() -> Iterator[Any]:
        for _ in range(8):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(torch.randn(64, 3, 224, 224, device="cuda")).float().square().mean()
            yield loss

    return _training(model, losses)


def llama_decode() -> Pass:
    """An 8-layer Llama in bfloat16: 6 batches of 4 to 48 prompts, of 64 to 900 tokens, plus 12."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=8, hidden_size=2048, num_attention_heads=16, intermediate_size=5632
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM(config).to(torch.bfloat16).eval()

    def one_pass() -> Iterator[Any]:
        torch.manual_seed(1)
        shapes = random.Random(0)
        for _ in range(6):
            shape = shapes.randint(4, 48), shapes.randint(64, 900)
            prompts = torch.randint(30000, shape, device="cuda")
            greedy = {"do_sample": False, "pad_token_id": 0}
            yield model.generate(prompts, min_new_tokens=12, max_new_tokens=12, **greedy)[:, -12:]

    return one_pass


WORKLOADS: dict[str, Callable[[], Pass]] = {
    "gpt2-train": lambda: gpt2_train(LENGTHS),
    "gpt2-longest-first": lambda: gpt2_train([992, *LENGTHS[:-1]]),
    "llama-decode": llama_decode,
    "resnet50-train": resnet50_train,
}


def start(name: str) -> Pass:
    """Build a workload's model on the GPU."""
    # cuDNN's attention builds a plan for each new length, which would take most of the time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(0)
    return WORKLOADS[name]()
