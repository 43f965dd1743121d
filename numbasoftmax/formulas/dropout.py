"""Dropout, alone and after a softmax."""

import numpy as np

from ..graph import softmaxes as ns
from ..graph.builtin import (
    Number,
    Row,
    builtin,
    chain_rule,
    everywhere,
    is_kept,
    keep_scale,
    logits,
    plain_expectation,
)


@builtin()
def dropout(x: Row, *, draws: bool = False, with_mask: bool = False) -> dict[str, Row]:
    """It is its own backward pass. Unless it `draws`, it keeps all that the call's mask does."""
    kept, scale = is_kept(x) if draws else everywhere(x), keep_scale(x)
    results = {"out": np.where(kept & (scale != 0), x * scale, 0)}
    return results | {"kept": kept} if with_mask else results


@builtin()
def softmax_dropout(x: Row, bias: Row = None, *, temperature: Number) -> Row:
    return np.where(is_kept(x), ns.softmax(logits(x, temperature, bias)) * keep_scale(x), 0)


@builtin()
def softmax_dropout_backward(x: Row, dy: Row, bias: Row = None, *, temperature: Number) -> Row:
    """It works out the softmax and the mask again, which costs less than reading them."""
    z = logits(x, temperature, bias)
    kept_dy = np.where(is_kept(x), dy, 0)
    centred = kept_dy - plain_expectation(kept_dy, z)
    return chain_rule(ns.softmax(z) * keep_scale(x) * centred, temperature)
