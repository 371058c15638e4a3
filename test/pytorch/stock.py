"""Plain PyTorch with the parameter names and calls of the modules that tileweld replaces."""

import torch
import torchdiffeq
from torch import nn
from torch.nn import functional as F

from tileweld.nn.hyena import SineFilter


def contract(a, b, outgoing):
    a, b = a.movedim(-1, -3), b.movedim(-1, -3)
    return (a @ b.mT if outgoing else a.mT @ b).movedim(-3, -1)


class OpenFoldTriangle(nn.Module):
    def __init__(self, width, hidden, outgoing):
        super().__init__()
        self._outgoing = outgoing
        self.layer_norm_in, self.layer_norm_out = nn.LayerNorm(width), nn.LayerNorm(hidden)
        self.linear_a_p, self.linear_a_g, self.linear_b_p, self.linear_b_g = (
            nn.Linear(width, hidden) for _ in range(4)
        )
        self.linear_g, self.linear_z = nn.Linear(width, width), nn.Linear(hidden, width)

    def forward(self, z, mask):
        x = self.layer_norm_in(z)
        a = self.linear_a_p(x) * self.linear_a_g(x).sigmoid() * mask[..., None]
        b = self.linear_b_p(x) * self.linear_b_g(x).sigmoid() * mask[..., None]
        return self.linear_z(self.layer_norm_out(contract(a, b, self._outgoing))) * self.linear_g(x).sigmoid()


class BoltzTriangle(nn.Module):
    def __init__(self, width, outgoing):
        super().__init__()
        self.way = outgoing
        self.norm_in, self.norm_out = nn.LayerNorm(width), nn.LayerNorm(width)
        self.p_in, self.g_in = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.p_out, self.g_out = (nn.Linear(width, width, bias=False) for _ in range(2))

    def forward(self, z, mask):
        x = self.norm_in(z)
        a, b = (self.p_in(x) * self.g_in(x).sigmoid() * mask[..., None]).chunk(2, -1)
        return self.p_out(self.norm_out(contract(a, b, self.way))) * self.g_out(x).sigmoid()


def circular(u, k, points):
    real = torch.promote_types(u.dtype, torch.float32)
    spectrum = torch.fft.fft(u.to(real), points) * torch.fft.fft(k.to(real), points)
    return torch.fft.ifft(spectrum).real[..., : u.shape[-1]].to(u.dtype)


class GatedConvolution(nn.Module):
    """With `conv` as FlashFFTConv, or without."""

    def __init__(self, channels, taps, points, conv=None):
        super().__init__()
        self.k = nn.Parameter(torch.randn(channels, taps) / taps**0.5)
        self.points, self.conv = points, conv

    def forward(self, u, pregate, postgate):
        if self.conv is not None:
            return self.conv(u, self.k, pregate, postgate)
        return circular(u * pregate, self.k, self.points) * postgate


class HyenaOperator(nn.Module):
    def __init__(self, d_model, l_max, order):
        super().__init__()
        self.d_model, self.l_max, self.order = d_model, l_max, order
        streams = d_model * (order + 1)
        self.dropout = nn.Dropout(0)
        self.in_proj, self.out_proj = nn.Linear(d_model, streams), nn.Linear(d_model, d_model)
        self.short_filter = nn.Conv1d(streams, streams, 3, padding=2, groups=streams)
        self.filter_fn = SineFilter(d_model * (order - 1), l_max, 8)

    def forward(self, u):
        length = u.shape[1]
        streams = list(self.short_filter(self.in_proj(u).mT)[..., :length].split(self.d_model, 1))
        taps = self.filter_fn.filter(length)[0].T.split(self.d_model)
        v = streams.pop()
        for k, skip in zip(taps, self.filter_fn.bias.split(self.d_model), strict=True):
            w = v * streams.pop()
            v = circular(w, k, 2 * length) + skip[:, None] * w
        return self.out_proj((v * streams[0]).mT)


class Evo2Filters(nn.Module):
    def __init__(self, channels, groups, taps=None, modes=None):
        super().__init__()
        self.short_filter_weight = nn.Parameter(torch.randn(3 * channels, 1, 3))
        self.D = None if taps and taps < 128 else nn.Parameter(torch.randn(channels))
        self.h = nn.Parameter(torch.randn(groups, 1, taps) / taps**0.5) if taps else None
        if modes:
            self.log_poles = nn.Parameter(-0.05 - torch.rand(groups, modes, 1))
            self.residues = nn.Parameter(torch.randn(groups, modes))

    def forward(self, u):
        length, channels = u.shape[1], u.shape[2] // 3
        z = F.conv1d(u.mT, self.short_filter_weight, padding=2, groups=3 * channels)[..., :length]
        w = z[:, 1::3] * z[:, 2::3]
        if self.h is None:
            h = (self.residues[..., None] * (self.log_poles * torch.arange(length, device=u.device)).exp()).sum(1, True)
        else:
            h = self.h
        h = h.repeat_interleave(channels // len(h), 0)
        if self.D is None:
            y = F.conv1d(w, h, padding=h.shape[2] - 1, groups=channels)[..., :length]
        else:
            y = circular(w, h[:, 0], length + h.shape[2]) + self.D[:, None] * w
        return (y * z[:, 0::3]).mT


class ResidualUnit(nn.Module):
    """As SpliceAI's."""

    def __init__(self, channels, taps, dilation):
        super().__init__()
        self.bn1, self.bn2 = nn.BatchNorm1d(channels), nn.BatchNorm1d(channels, 1e-3, None)
        self.conv1 = nn.Conv1d(channels, channels, taps, dilation=dilation, padding="same", bias=False)
        self.conv2 = nn.Conv1d(channels, channels, taps, dilation=dilation, padding=dilation * (taps // 2))

    def forward(self, x):
        return x + self.conv2(F.silu(self.bn2(self.conv1(F.gelu(self.bn1(x))))))


def mlp(*widths, activation=nn.SiLU):
    layers = [part for pair in zip(widths, widths[1:], strict=False) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def field_of(net):
    return lambda t, x: net(torch.cat([x, t.expand(len(x)).to(x.dtype)[:, None]], 1)).to(x.dtype)


class Sampler(nn.Module):
    """With tileweld's `odeint`, or with torchdiffeq's."""

    def __init__(self, net, odeint=None):
        super().__init__()
        self.net, self.odeint = net, odeint

    def forward(self, x):
        times = [0, 0.25, 0.75, 1]
        if self.odeint is not None:
            return self.odeint(self.net, x, times, method="rk4")
        return torchdiffeq.odeint(
            field_of(self.net), x, torch.tensor(times, dtype=torch.float64).to(x.device), method="rk4"
        )


class Velocity(nn.Module):
    """As flow matching trains one, with a time for each sample."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        t = (torch.arange(x.shape[0], device=x.device) % 8).to(x.dtype) / 8
        return field_of(self.net)(t, x) if isinstance(self.net, nn.Sequential) else self.net(t, x)
