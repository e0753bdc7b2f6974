# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201, ANN202
"""The detail block (16 tokens of width 24, 4 heads) as two Triton kernels each way: attention, then the MLP.

Widths are padded to 32, and head h lives in columns 8h..8h+5. Column 24 of a normalised row is 1 and picks up
the bias from the 32×32 matrices W that `detail_fused.pack` builds. A program takes G cells at a time. The
backward kernels recompute the forward pass, and each program writes its own partial sum of dW.
"""

import triton
import triton.language as tl

DIM = tl.constexpr(24)


@triton.jit
def _rows(group, n_rows, G: tl.constexpr):
    """Returns the offsets of the tokens in one group of G cells, and a mask of those that exist."""
    row = tl.cast(group, tl.int32).to(tl.int64) * (16 * G) + tl.arange(0, 16 * G)[:, None]
    col = tl.arange(0, 32)[None, :]
    return row * DIM + col, (row < n_rows) & (col < DIM)


@triton.jit
def _matrix(W, index):
    """Returns the addresses of one 32×32 matrix in a stack."""
    return W + (index * 1024 + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :])


@triton.jit
def _load_attention(W):
    """Loads the matrices of the queries, keys, values and output."""
    return tl.load(_matrix(W, 0)), tl.load(_matrix(W, 1)), tl.load(_matrix(W, 2)), tl.load(_matrix(W, 3))


@triton.jit
def _as_rows(x, dtype: tl.constexpr, G: tl.constexpr):
    """Turns (G, 16, 32) into (16·G, 32)."""
    return tl.reshape(x.to(dtype), (16 * G, 32))


@triton.jit
def _norm(x):
    """Computes LayerNorm without its scale and shift, and sets column 24 to 1. Also returns 1 / deviation."""
    col = tl.arange(0, 32)[None, :]
    centred = tl.where(col < DIM, x - tl.sum(x, 1)[:, None] / DIM, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / DIM + 1e-6)
    return tl.where(col == DIM, 1.0, centred * rstd), rstd


@triton.jit
def _norm_backward(dn, n, rstd):
    dn = tl.where(tl.arange(0, 32)[None, :] < DIM, dn, 0.0)
    return (dn - (tl.sum(dn, 1)[:, None] + n * tl.sum(dn * n, 1)[:, None]) / DIM) * rstd


@triton.jit
def _head(x, h):
    """Zeroes all columns but those of head h."""
    return tl.where(tl.arange(0, 32)[None, None, :] // 8 == h, x, tl.zeros_like(x))


@triton.jit
def _project(x, w, G: tl.constexpr):
    """Multiplies rows (16·G, 32) by a matrix, and returns them by cell, (G, 16, 32)."""
    return tl.reshape(tl.dot(x, w).to(w.dtype), (G, 16, 32))


@triton.jit
def _attend(q, k, h):
    """Returns the attention weights of head h, (G, 16, 16)."""
    s = tl.dot(_head(q, h), tl.trans(k, 0, 2, 1))
    p = tl.exp(s - tl.max(s, 2)[:, :, None])
    return p * (1.0 / tl.sum(p, 2))[:, :, None]


@triton.jit
def _cdf(u):
    """Returns the normal distribution function, with which GELU(u) is u · cdf(u)."""
    return 0.5 + 0.5 * tl.erf(u * 0.7071067811865476)


@triton.jit
def attention_forward(X, W, B, Y, n_rows, G: tl.constexpr):
    wq, wk, wv, wo = _load_attention(W)
    bias = tl.load(B + tl.arange(0, 32))[None, :]
    for group in range(tl.program_id(0), tl.cdiv(n_rows, 16 * G), tl.num_programs(0)):
        at, inside = _rows(group, n_rows, G)
        x = tl.load(X + at, inside, 0.0).to(tl.float32)
        n = _norm(x)[0].to(wq.dtype)
        q = _project(n, wq, G)
        k = _project(n, wk, G)
        v = _project(n, wv, G)
        o = tl.zeros((G, 16, 32), tl.float32)
        for h in tl.static_range(4):
            o = tl.dot(_attend(q, k, h).to(v.dtype), _head(v, h), o)
        tl.store(Y + at, tl.dot(_as_rows(o, wo.dtype, G), wo, x + bias), inside)


@triton.jit
def attention_backward(X, W, DY, DX, DW, n_rows, G: tl.constexpr):
    wq, wk, wv, wo = _load_attention(W)
    low = wq.dtype
    zeros = tl.zeros((32, 32), tl.float32)
    dwq, dwk, dwv, dwo = zeros, zeros, zeros, zeros
    for group in range(tl.program_id(0), tl.cdiv(n_rows, 16 * G), tl.num_programs(0)):
        at, inside = _rows(group, n_rows, G)
        dy = tl.load(DY + at, inside, 0.0)
        full, rstd = _norm(tl.load(X + at, inside, 0.0).to(tl.float32))
        n = full.to(low)
        q = _project(n, wq, G)
        k = _project(n, wk, G)
        v = _project(n, wv, G)
        do = _project(dy.to(low), tl.trans(wo), G)
        o = tl.zeros((G, 16, 32), tl.float32)
        dq, dk, dv = o, o, o
        for h in tl.static_range(4):
            p = _attend(q, k, h)
            dp = tl.dot(_head(do, h), tl.trans(v, 0, 2, 1))
            ds = (p * (dp - tl.sum(p * dp, 2)[:, :, None])).to(low)
            o = tl.dot(p.to(low), _head(v, h), o)
            dv = tl.dot(tl.trans(p.to(low), 0, 2, 1), _head(do, h), dv)
            dq = tl.dot(ds, _head(k, h), dq)
            dk = tl.dot(tl.trans(ds, 0, 2, 1), _head(q, h), dk)
        dq_rows = _as_rows(dq, low, G)
        dk_rows = _as_rows(dk, low, G)
        dv_rows = _as_rows(dv, low, G)
        o_rows = _as_rows(o, low, G)
        dwq = tl.dot(tl.trans(n), dq_rows, dwq)
        dwk = tl.dot(tl.trans(n), dk_rows, dwk)
        dwv = tl.dot(tl.trans(n), dv_rows, dwv)
        dwo = tl.dot(tl.trans(o_rows), dy.to(low), dwo)
        dn = tl.dot(dv_rows, tl.trans(wv), tl.dot(dk_rows, tl.trans(wk), tl.dot(dq_rows, tl.trans(wq))))
        tl.store(DX + at, dy.to(tl.float32) + _norm_backward(dn, full, rstd), inside)
    partial_sums = DW + tl.program_id(0) * 4096
    tl.store(_matrix(partial_sums, 0), dwq)
    tl.store(_matrix(partial_sums, 1), dwk)
    tl.store(_matrix(partial_sums, 2), dwv)
    tl.store(_matrix(partial_sums, 3), dwo)


@triton.jit
def mlp_forward(X, W, B, Y, n_rows, G: tl.constexpr):
    bias = tl.load(B + tl.arange(0, 32))[None, :]
    for group in range(tl.program_id(0), tl.cdiv(n_rows, 16 * G), tl.num_programs(0)):
        at, inside = _rows(group, n_rows, G)
        x = tl.load(X + at, inside, 0.0).to(tl.float32)
        n = _norm(x)[0].to(W.dtype.element_ty)
        y = x + bias
        for third in tl.static_range(3):  # The 96 hidden units are taken 32 at a time.
            u = tl.dot(n, tl.load(_matrix(W, third)))
            y = tl.dot((u * _cdf(u)).to(n.dtype), tl.load(_matrix(W, 3 + third)), y)
        tl.store(Y + at, y, inside)


@triton.jit
def _mlp_third(W, third, n, dy, dn, dw1, dw2):
    """Adds the gradients through 32 of the hidden units to dn, dw1 and dw2."""
    w1 = tl.load(_matrix(W, third))
    w2 = tl.load(_matrix(W, 3 + third))
    u = tl.dot(n, w1)
    cdf = _cdf(u)
    du = (tl.dot(dy, tl.trans(w2)) * (cdf + u * tl.exp(-0.5 * u * u) * 0.3989422804014327)).to(n.dtype)
    dw2 = tl.dot(tl.trans((u * cdf).to(n.dtype)), dy, dw2)
    return tl.dot(du, tl.trans(w1), dn), tl.dot(tl.trans(n), du, dw1), dw2


@triton.jit
def mlp_backward(X, W, DY, DX, DW, n_rows, G: tl.constexpr):
    low = W.dtype.element_ty
    zeros = tl.zeros((32, 32), tl.float32)
    up0, up1, up2 = zeros, zeros, zeros  # the gradients of fc1's thirds
    down0, down1, down2 = zeros, zeros, zeros  # and of fc2's
    for group in range(tl.program_id(0), tl.cdiv(n_rows, 16 * G), tl.num_programs(0)):
        at, inside = _rows(group, n_rows, G)
        dy = tl.load(DY + at, inside, 0.0)
        full, rstd = _norm(tl.load(X + at, inside, 0.0).to(tl.float32))
        n = full.to(low)
        dn = tl.zeros((16 * G, 32), tl.float32)
        dn, up0, down0 = _mlp_third(W, 0, n, dy.to(low), dn, up0, down0)
        dn, up1, down1 = _mlp_third(W, 1, n, dy.to(low), dn, up1, down1)
        dn, up2, down2 = _mlp_third(W, 2, n, dy.to(low), dn, up2, down2)
        tl.store(DX + at, dy.to(tl.float32) + _norm_backward(dn, full, rstd), inside)
    partial_sums = DW + tl.program_id(0) * 6144
    tl.store(_matrix(partial_sums, 0), up0)
    tl.store(_matrix(partial_sums, 1), up1)
    tl.store(_matrix(partial_sums, 2), up2)
    tl.store(_matrix(partial_sums, 3), down0)
    tl.store(_matrix(partial_sums, 4), down1)
    tl.store(_matrix(partial_sums, 5), down2)
