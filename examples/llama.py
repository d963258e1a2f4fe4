"""A Llama-family decoder on Stridewise's operators."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Literal, get_args

import numpy as np

import stridewise as sw
from checkpoint import ModelError, Weights
from llama_config import Config

# A prompt is read in pieces of this many tokens, which bounds the activations' memory.
PREFILL_TOKENS = 512

Format = Literal["q8_0", "q4_0"]
FORMATS: tuple[Format, ...] = get_args(Format)


def require_whole_blocks(config: Config) -> None:
    for width in (config.hidden, config.intermediate, config.heads * config.head_width):
        if width % 32:
            raise ModelError(
                f"the model has rows of {width} weights, and quantised blocks hold 32 each. "
                "Run it unquantised."
            )


@dataclass
class Linear:
    weight: sw.Tensor
    bias: sw.Tensor | None
    format: Format | None

    def __call__(self, x: sw.Tensor, out: sw.Tensor) -> None:
        sw.linear(x, self.weight, self.bias, weight_format=self.format, out=out)


@dataclass
class Layer:
    attention_norm: sw.Tensor
    query_key_value: Linear
    head_norms: tuple[sw.Tensor, sw.Tensor] | None
    attention_output: Linear
    mlp_norm: sw.Tensor
    gate_up: Linear
    down: Linear
    window: int | None


class Model:
    """The weights, with the projections that share an input joined into one.

    With a format, every matrix is quantised as it is read, the embedding too.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        dtype: str,
        device: str,
        format: Format | None = None,
    ) -> None:
        self.format = format
        self.config, self.dtype, self.device, self._weights = config, dtype, device, weights
        table = [("model.embed_tokens.weight", config.vocabulary)]
        self.embedding = self._joined(table, config.hidden)
        self.layers = [self._layer(i, window) for i, window in enumerate(config.windows)]
        self.norm = self._norm("model.norm", config.hidden)
        head = [("lm_head.weight", config.vocabulary)]
        self.head = self.embedding if config.tied else self._joined(head, config.hidden)

    def _joined(self, parts: Sequence[tuple[str, int]], *width: int) -> sw.Tensor:
        tensors = [self._weights.read(name, (rows, *width), self.device) for name, rows in parts]
        stored = {str(tensor.dtype) for tensor in tensors}
        format = self.format if width else None
        wide = "float32" if format else self.dtype  # so that quantising is the only rounding
        # linear reads 16-bit weights beside float32 activations: the same values in half the bytes.
        narrow = bool(width) and wide == "float32" and stored in ({"bfloat16"}, {"float16"})
        dtype = stored.pop() if narrow else wide
        result = sw.empty((sum(map(len, tensors)), *width), dtype, device=self.device)
        start = 0
        for tensor in tensors:
            sw.cast(tensor, dtype, out=result[start : start + len(tensor)])
            start += len(tensor)
        if format:
            result = sw.quantize_blocks(result, format)
        return result

    def _norm(self, name: str, width: int) -> sw.Tensor:
        return self._joined([(f"{name}.weight", width)])

    def _linear(self, prefix: str, width: int, **rows: int) -> Linear:
        weights, biases = (
            [(f"{prefix}.{name}_proj.{kind}", count) for name, count in rows.items()]
            for kind in ("weight", "bias")
        )
        bias = self._joined(biases) if biases[0][0] in self._weights else None
        return Linear(self._joined(weights, width), bias, self.format)

    def _layer(self, index: int, window: int | None) -> Layer:
        c, layer = self.config, f"model.layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        queries, keys = c.heads * c.head_width, c.key_heads * c.head_width
        head_norms = None
        if f"{attention}.q_norm.weight" in self._weights:
            head_norms = (
                self._norm(f"{attention}.q_norm", c.head_width),
                self._norm(f"{attention}.k_norm", c.head_width),
            )
        return Layer(
            attention_norm=self._norm(f"{layer}.input_layernorm", c.hidden),
            query_key_value=self._linear(attention, c.hidden, q=queries, k=keys, v=keys),
            head_norms=head_norms,
            attention_output=self._linear(attention, queries, o=c.hidden),
            mlp_norm=self._norm(f"{layer}.post_attention_layernorm", c.hidden),
            gate_up=self._linear(mlp, c.hidden, gate=c.intermediate, up=c.intermediate),
            down=self._linear(mlp, c.intermediate, down=c.hidden),
            window=window,
        )


class Activations:
    """The buffers for a number of tokens, and the views through which operators share them."""

    def __init__(self, model: Model, tokens: int) -> None:
        def empty(*shape: int) -> sw.Tensor:
            return sw.empty((tokens, *shape), model.dtype, device=model.device)

        c = model.config
        self.tokens = tokens
        self.residual, self.x = empty(c.hidden), empty(c.hidden)
        heads = empty(c.heads + 2 * c.key_heads, c.head_width)
        self.query_key_value = heads.reshape(tokens, -1)
        self.query_key = heads[:, : c.heads + c.key_heads]
        self.query, self.key = self.query_key[:, : c.heads], self.query_key[:, c.heads :]
        self.query_by_head = self.query.permute(1, 0, 2)
        key_value = heads[:, c.heads :].reshape(tokens, 2, c.key_heads, c.head_width)
        self.key_value_by_head = key_value.permute(1, 2, 0, 3)
        attended = empty(c.heads, c.head_width)
        self.attended = attended.reshape(tokens, -1)
        self.attended_by_head = attended.permute(1, 0, 2)
        self.gate_up = empty(2 * c.intermediate)
        self.gate, self.up = self.gate_up[:, : c.intermediate], self.gate_up[:, c.intermediate :]


class Context:
    """One sequence of up to `capacity` tokens, with its cache of keys and values."""

    def __init__(self, model: Model, capacity: int) -> None:
        c = model.config
        self.model, self.length = model, 0
        shape = (2, c.key_heads, capacity, c.head_width)
        self._caches = [sw.empty(shape, model.dtype, device=model.device) for _ in model.layers]
        # Constants of the architecture, like its weights.
        angles = np.outer(np.arange(capacity), c.frequencies)
        self._sin, self._cos = (
            sw.asarray(table, device=model.device).to("float32")
            for table in (np.sin(angles), np.cos(angles))
        )
        self._positions = sw.asarray(np.arange(capacity), device=model.device)
        self._buffers = Activations(model, 1)

    def extend(self, tokens: Sequence[int]) -> sw.Tensor:
        """Appends the tokens, and returns the float32 logits of the next one."""
        for start in range(0, len(tokens), PREFILL_TOKENS):
            self._forward(tokens[start : start + PREFILL_TOKENS])
        return self._logits(self._buffers.residual[-1])

    def extend_by_piece(self, tokens: Sequence[int]) -> Iterator[sw.Tensor]:
        """Appends the tokens a piece at a time, and gives the logits after each token of it."""
        for start in range(0, len(tokens), PREFILL_TOKENS):
            self._forward(tokens[start : start + PREFILL_TOKENS])
            yield self._logits(self._buffers.residual)

    def _logits(self, residual: sw.Tensor) -> sw.Tensor:
        model = self.model
        x = sw.rms_norm(residual, model.config.hidden, model.norm, model.config.eps)
        logits: sw.Tensor = sw.linear(
            x, model.head, weight_format=model.format, out_dtype="float32"
        )
        return logits

    def _forward(self, tokens: Sequence[int]) -> None:
        model, c = self.model, self.model.config
        if self._buffers.tokens != len(tokens):
            self._buffers = Activations(model, len(tokens))
        a, start, end = self._buffers, self.length, self.length + len(tokens)
        positions = self._positions[start:end]
        embedded = sw.embedding(sw.asarray(tokens, device=model.device), model.embedding)
        if model.format:
            sw.dequantize_blocks(embedded, model.format, model.dtype, out=a.residual)
        else:
            sw.cast(embedded, model.dtype, out=a.residual)
        for layer, cache in zip(model.layers, self._caches, strict=True):
            sw.rms_norm(a.residual, c.hidden, layer.attention_norm, c.eps, out=a.x)
            layer.query_key_value(a.x, a.query_key_value)
            if layer.head_norms:
                for heads, weight in zip((a.query, a.key), layer.head_norms, strict=True):
                    sw.rms_norm(heads, c.head_width, weight, c.eps, out=heads)
            sw.rope(a.query_key, positions, self._sin, self._cos, out=a.query_key)
            sw.rearrange(a.key_value_by_head, out=cache[:, :, start:end])
            sw.scaled_dot_product_attention(
                a.query_by_head,
                cache[0, :, :end],
                cache[1, :, :end],
                is_causal="bottom_right",
                enable_gqa=True,
                window=layer.window,
                out=a.attended_by_head,
            )
            layer.attention_output(a.attended, a.x)
            sw.add(a.residual, a.x, out=a.residual)

            sw.rms_norm(a.residual, c.hidden, layer.mlp_norm, c.eps, out=a.x)
            layer.gate_up(a.x, a.gate_up)
            sw.swiglu(a.gate, a.up, out=a.gate)
            layer.down(a.gate, a.x)
            sw.add(a.residual, a.x, out=a.residual)
        self.length = end


def generate(
    model: Model, prompt: Sequence[int], limit: int, temperature: float = 0, seed: int | None = None
) -> Iterator[int]:
    """Up to `limit` tokens that follow the prompt. The first costs the prefill."""
    context, random = Context(model, len(prompt) + limit), Random(seed)
    tokens = prompt
    for _ in range(limit):
        token = sw.sample(context.extend(tokens), random.random(), temperature).item()
        yield token
        tokens = [token]
