"""What the operators compute, in plain NumPy at the precision of their arguments."""

import math

import numpy as np

from numerics import BOOL

_erf = np.vectorize(math.erf, otypes=[float])
_erfc = np.vectorize(math.erfc, otypes=[float])


def root_pi(x):
    return np.sqrt(4 * np.arctan(x.dtype.type(1)))


def erfc(x):
    """The C library's takes a float64. The second term puts back what rounding to it loses."""
    x = np.clip(x, -40, 40)
    head = x.astype(float)
    return _erfc(head) - (x - head) * 2 / root_pi(x) * np.exp(-x * x)


def erf(x):
    if x.dtype != np.longdouble:
        return _erf(x)
    # A series of positive terms, for the precision that math.erf lacks.
    near, series = np.clip(x, -3, 3), 1
    for odd in range(121, 1, -2):
        series = 1 + series * (2 * near * near / odd)
    far = np.sign(x) * (1 - erfc(np.abs(x)))
    return np.where(x == near, 2 / root_pi(x) * near * np.exp(-near * near) * series, far)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def sigmoid_slope(x):
    return sigmoid(x) * sigmoid(-x)


def silu(input):
    return input / (1 + np.exp(-input))


def silu_slope(x):
    return sigmoid(x) * (1 + x * sigmoid(-x))


def softplus(input, beta=1, threshold=20):
    return np.where(beta * input > threshold, input, np.log1p(np.exp(beta * input)) / beta)


def softplus_slope(x, beta=1, threshold=20):
    return np.where(beta * x > threshold, 1, sigmoid(beta * x))


def gelu_exponent(x, cubes=1):
    one = x.dtype.type(1)
    return np.sqrt(8 * one) / root_pi(x) * (x + cubes * 44715 * one / 10**6 * x**3)


def gelu(input, approximate="none"):
    if approximate == "tanh":
        return input / (1 + np.exp(-gelu_exponent(input)))
    return input * erfc(-input / np.sqrt(input.dtype.type(2))) / 2


def gelu_slope(x, approximate="none"):
    if approximate == "tanh":
        exponent = gelu_exponent(x)
        return sigmoid(exponent) * (1 + gelu_exponent(x, cubes=3) * sigmoid(-exponent))
    z = x / np.sqrt(x.dtype.type(2))
    # A result that underflows keeps its sign.
    return np.where(z < -28, 0 * z, erfc(-z) / 2 + z / root_pi(x) * np.exp(-z * z))


def add(input, other, alpha=1):
    return input | other if input.dtype == BOOL else input + alpha * other


def divide(input, other, rounding_mode=None):
    if rounding_mode is None:
        floats = input.dtype.kind == "f"
        return input / other if floats else input.astype("f4").astype(float) / other.astype("f4")
    if rounding_mode == "floor":
        return input // other
    if input.dtype.kind == "f":
        return np.trunc(input / other)
    return input // other + ((input % other != 0) & ((input < 0) != (other < 0)))


def total(input, dim=None, keepdim=False):
    dtype = None if input.dtype.kind == "f" else np.int64
    return input.sum(dim, dtype=dtype, keepdims=keepdim)


def softmax(input, dim):
    weights = np.exp(input - input.max(dim, keepdims=True, initial=-np.inf))
    return weights / weights.sum(dim, keepdims=True)


def causal_softmax(x):
    rows, columns = x.shape[-2:]
    visible = np.tri(rows, columns, columns - rows, dtype=bool)
    return np.where(visible, softmax(np.where(visible, x, -np.inf), -1), 0)


def rms_norm(input, normalized_shape, weight=1, eps=None):
    axes = tuple(range(-len(normalized_shape), 0))
    mean = (input * input).sum(axes, keepdims=True) / max(math.prod(normalized_shape), 1)
    return input * weight / np.sqrt(mean + eps)


def rope(x, positions, sin, cos, interleaved=False, sign=-1):
    half = x.shape[-1] // 2
    first, second = (np.s_[::2], np.s_[1::2]) if interleaved else (np.s_[:half], np.s_[half:])
    s, c = sin[positions][..., None, :], cos[positions][..., None, :]
    result = np.empty_like(x)
    result[..., first] = x[..., first] * c + sign * x[..., second] * s
    result[..., second] = x[..., first] * s + x[..., second] * c
    return result


def linear(input, weight, bias=0, out_dtype=None):
    return input @ weight.T + bias


def gemm(a, b, alpha, beta, out):
    return alpha * (a @ b) + (beta * out if beta else 0)


def repeated_heads(tensor, query, enable_gqa):
    return tensor.repeat(query.shape[-3] // tensor.shape[-3], -3) if enable_gqa else tensor


def attention_scores(query, key, attn_mask=None, is_causal=False, scale=None, window=None):
    """-inf where a key is hidden."""
    queries, keys = query.shape[-2], key.shape[-2]
    scores = query @ key.swapaxes(-1, -2) * (scale or 1 / math.sqrt(query.shape[-1]))
    visible = np.ones(scores.shape, bool)
    diagonal = keys - queries if is_causal == "bottom_right" else 0
    if is_causal:
        visible &= np.tri(queries, keys, diagonal, dtype=bool)
    if window:
        visible &= ~np.tri(queries, keys, diagonal - window, dtype=bool)
    if attn_mask is not None:
        visible &= attn_mask if attn_mask.dtype == BOOL else attn_mask != -np.inf
        scores = scores if attn_mask.dtype == BOOL else scores + attn_mask
    return np.where(visible, scores, -np.inf)


def visible_product(weights, visible, rows):
    """weights @ rows, in which a NaN of `rows` passes only where it is visible."""
    poisoned = visible.astype("f4") @ np.isnan(rows).astype("f4") > 0
    return np.where(poisoned, np.nan, np.where(visible, weights, 0) @ np.nan_to_num(rows))


def attention(query, key, value, attn_mask=None, enable_gqa=False, return_lse=False, **options):
    key, value = (repeated_heads(t, query, enable_gqa) for t in (key, value))
    scores = attention_scores(query, key, attn_mask, **options)
    with np.errstate(invalid="ignore", divide="ignore"):
        output = visible_product(softmax(scores, -1), scores != -np.inf, value)
        if not return_lse:
            return output
        return output, np.logaddexp.reduce(scores, -1, initial=-np.inf)


def attention_backward(grad, query, key, value, enable_gqa=False, change=np.positive, **options):
    """With change=np.abs, the sums of the magnitudes of each gradient's terms."""
    keys, values = (repeated_heads(t, query, enable_gqa) for t in (key, value))
    scores = attention_scores(query, keys, **options)
    visible = scores != -np.inf
    with np.errstate(invalid="ignore"):
        weights = np.where(visible, softmax(scores, -1), 0)
    slopes = np.where(visible, change(grad) @ change(values).swapaxes(-1, -2), 0)
    slopes = weights * (slopes + change(-(weights * slopes).sum(-1, keepdims=True)))
    slopes *= options.get("scale") or 1 / math.sqrt(query.shape[-1])

    def summed(left, rows, tensor, axes):
        terms = visible_product(left.swapaxes(*axes), visible.swapaxes(*axes), change(rows))
        if enable_gqa:
            *batch, heads, length, width = terms.shape
            own = tensor.shape[-3]
            terms = terms.reshape(*batch, own, heads // own, length, width).sum(-3)
        shape = (1,) * (terms.ndim - tensor.ndim) + tensor.shape
        return terms.sum(tuple(i for i, n in enumerate(shape) if n == 1)).reshape(tensor.shape)

    return (
        summed(slopes, keys, query, (-1, -1)),
        summed(slopes, query, key, (-1, -2)),
        summed(weights, grad, value, (-1, -2)),
    )


def paged_attention(
    q, k_cache, v_cache, block_tables, seq_lens, cum_seq_lens_q=None, alibi_slopes=None, **options
):
    starts = range(len(q) + 1) if cum_seq_lens_q is None else cum_seq_lens_q.tolist()
    output, lse = np.zeros((*q.shape[:2], v_cache.shape[-1]), q.dtype), np.zeros_like(q[..., 0])
    common = options | {"is_causal": "bottom_right", "enable_gqa": True, "return_lse": True}
    for s, length in enumerate(seq_lens.tolist()):
        own = slice(starts[s], starts[s + 1])
        tokens, queries = np.arange(length), q[own].swapaxes(0, 1)
        entries, rows = np.divmod(tokens, k_cache.shape[2])
        pages = block_tables[s, entries].astype(np.int64).clip(0, len(k_cache) - 1)
        keys, values = (cache[pages, :, rows].swapaxes(0, 1) for cache in (k_cache, v_cache))
        distances = tokens - np.arange(length - queries.shape[1], length)[:, None]
        bias = None if alibi_slopes is None else alibi_slopes[:, None, None] * distances
        results = attention(queries, keys, values, bias, **common)
        output[own], lse[own] = (result.swapaxes(0, 1) for result in results)
    return (output, lse) if options.get("return_lse") else output


def running_probabilities(logits, temperature=1, top_k=0, top_p=1):
    """One row's candidates, best first, and the running sum of their probabilities."""
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    running = softmax(logits[order] / temperature, 0).cumsum()
    kept = min(np.searchsorted(running, top_p) + 1, len(order))
    return order[:kept], running[:kept] / running[kept - 1]


def sample(logits, uniform, **options):
    result = np.empty(logits.shape[:-1], np.int64)
    for index in np.ndindex(result.shape):
        row = logits[index]
        if not np.isfinite(row.max()) or options.get("temperature") == 0:
            result[index] = row.argmax()
            continue
        order, running = running_probabilities(row, **options)
        result[index] = order[np.searchsorted(running, uniform[index])]
    return result
