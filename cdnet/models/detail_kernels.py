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
def _rows(tile, n_rows, ROWS: tl.constexpr):
    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, 32)[None, :]
    return row * DIM + col, (row < n_rows) & (col < DIM)


@triton.jit
def _square(index):
    return index * 1024 + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]


@triton.jit
def _norm(x):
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
    return tl.where(tl.arange(0, 32)[None, None, :] // 8 == h, x, tl.zeros_like(x))


@triton.jit
def _groups(x, w, G: tl.constexpr):
    return tl.reshape(tl.dot(x, w).to(w.dtype), (G, 16, 32))


@triton.jit
def _attend(q, k, h):
    s = tl.dot(_head(q, h), tl.trans(k, 0, 2, 1))
    p = tl.exp(s - tl.max(s, 2)[:, :, None])
    return p * (1.0 / tl.sum(p, 2))[:, :, None]


@triton.jit
def _cdf(u):
    return 0.5 + 0.5 * tl.erf(u * 0.7071067811865476)


@triton.jit
def attention_forward(X, W, B, Y, n_rows, G: tl.constexpr):
    wq, wk = tl.load(W + _square(0)), tl.load(W + _square(1))
    wv, wo = tl.load(W + _square(2)), tl.load(W + _square(3))
    bias = tl.load(B + tl.arange(0, 32))[None, :]
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, 16 * G), tl.num_programs(0)):
        at, inside = _rows(tl.cast(tile, tl.int32), n_rows, 16 * G)
        x = tl.load(X + at, inside, 0.0).to(tl.float32)
        n = _norm(x)[0].to(wq.dtype)
        q, k, v = _groups(n, wq, G), _groups(n, wk, G), _groups(n, wv, G)
        o = tl.zeros((G, 16, 32), tl.float32)
        for h in tl.static_range(4):
            o = tl.dot(_attend(q, k, h).to(v.dtype), _head(v, h), o)
        tl.store(Y + at, tl.dot(tl.reshape(o.to(wo.dtype), (16 * G, 32)), wo, x + bias), inside)


@triton.jit
def attention_backward(X, W, DY, DX, DW, n_rows, G: tl.constexpr):
    wq, wk = tl.load(W + _square(0)), tl.load(W + _square(1))
    wv, wo = tl.load(W + _square(2)), tl.load(W + _square(3))
    low = wq.dtype
    dwq, dwk = tl.zeros((32, 32), tl.float32), tl.zeros((32, 32), tl.float32)
    dwv, dwo = tl.zeros((32, 32), tl.float32), tl.zeros((32, 32), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, 16 * G), tl.num_programs(0)):
        at, inside = _rows(tl.cast(tile, tl.int32), n_rows, 16 * G)
        dy = tl.load(DY + at, inside, 0.0)
        full, rstd = _norm(tl.load(X + at, inside, 0.0).to(tl.float32))
        n = full.to(low)
        q, k, v = _groups(n, wq, G), _groups(n, wk, G), _groups(n, wv, G)
        do = _groups(dy.to(low), tl.trans(wo), G)
        o, dq = tl.zeros((G, 16, 32), tl.float32), tl.zeros((G, 16, 32), tl.float32)
        dk, dv = tl.zeros((G, 16, 32), tl.float32), tl.zeros((G, 16, 32), tl.float32)
        for h in tl.static_range(4):
            p = _attend(q, k, h)
            dp = tl.dot(_head(do, h), tl.trans(v, 0, 2, 1))
            ds = (p * (dp - tl.sum(p * dp, 2)[:, :, None])).to(low)
            o = tl.dot(p.to(low), _head(v, h), o)
            dv = tl.dot(tl.trans(p.to(low), 0, 2, 1), _head(do, h), dv)
            dq = tl.dot(ds, _head(k, h), dq)
            dk = tl.dot(tl.trans(ds, 0, 2, 1), _head(q, h), dk)
        dq2, dk2 = tl.reshape(dq.to(low), (16 * G, 32)), tl.reshape(dk.to(low), (16 * G, 32))
        dv2, o2 = tl.reshape(dv.to(low), (16 * G, 32)), tl.reshape(o.to(low), (16 * G, 32))
        dwq, dwk = tl.dot(tl.trans(n), dq2, dwq), tl.dot(tl.trans(n), dk2, dwk)
        dwv, dwo = tl.dot(tl.trans(n), dv2, dwv), tl.dot(tl.trans(o2), dy.to(low), dwo)
        dn = tl.dot(dv2, tl.trans(wv), tl.dot(dk2, tl.trans(wk), tl.dot(dq2, tl.trans(wq))))
        tl.store(DX + at, dy.to(tl.float32) + _norm_backward(dn, full, rstd), inside)
    mine = DW + tl.program_id(0) * 4096
    tl.store(mine + _square(0), dwq)
    tl.store(mine + _square(1), dwk)
    tl.store(mine + _square(2), dwv)
    tl.store(mine + _square(3), dwo)


@triton.jit
def mlp_forward(X, W, B, Y, n_rows, G: tl.constexpr):
    bias = tl.load(B + tl.arange(0, 32))[None, :]
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, 16 * G), tl.num_programs(0)):
        at, inside = _rows(tl.cast(tile, tl.int32), n_rows, 16 * G)
        x = tl.load(X + at, inside, 0.0).to(tl.float32)
        n = _norm(x)[0].to(W.dtype.element_ty)
        y = x + bias
        for c in tl.static_range(3):
            u = tl.dot(n, tl.load(W + _square(c)))
            y = tl.dot((u * _cdf(u)).to(n.dtype), tl.load(W + _square(3 + c)), y)
        tl.store(Y + at, y, inside)


@triton.jit
def _mlp_third(W, c, n, dy, dn, dw1, dw2):
    w1, w2 = tl.load(W + _square(c)), tl.load(W + _square(3 + c))
    u = tl.dot(n, w1)
    cdf = _cdf(u)
    du = (tl.dot(dy, tl.trans(w2)) * (cdf + u * tl.exp(-0.5 * u * u) * 0.3989422804014327)).to(n.dtype)
    dw2 = tl.dot(tl.trans((u * cdf).to(n.dtype)), dy, dw2)
    return tl.dot(du, tl.trans(w1), dn), tl.dot(tl.trans(n), du, dw1), dw2


@triton.jit
def mlp_backward(X, W, DY, DX, DW, n_rows, G: tl.constexpr):
    low = W.dtype.element_ty
    a0, a1, a2 = tl.zeros((32, 32), tl.float32), tl.zeros((32, 32), tl.float32), tl.zeros((32, 32), tl.float32)
    b0, b1, b2 = tl.zeros((32, 32), tl.float32), tl.zeros((32, 32), tl.float32), tl.zeros((32, 32), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, 16 * G), tl.num_programs(0)):
        at, inside = _rows(tl.cast(tile, tl.int32), n_rows, 16 * G)
        dy = tl.load(DY + at, inside, 0.0)
        full, rstd = _norm(tl.load(X + at, inside, 0.0).to(tl.float32))
        n, dn = full.to(low), tl.zeros((16 * G, 32), tl.float32)
        dn, a0, b0 = _mlp_third(W, 0, n, dy.to(low), dn, a0, b0)
        dn, a1, b1 = _mlp_third(W, 1, n, dy.to(low), dn, a1, b1)
        dn, a2, b2 = _mlp_third(W, 2, n, dy.to(low), dn, a2, b2)
        tl.store(DX + at, dy.to(tl.float32) + _norm_backward(dn, full, rstd), inside)
    mine = DW + tl.program_id(0) * 6144
    tl.store(mine + _square(0), a0)
    tl.store(mine + _square(1), a1)
    tl.store(mine + _square(2), a2)
    tl.store(mine + _square(3), b0)
    tl.store(mine + _square(4), b1)
    tl.store(mine + _square(5), b2)
