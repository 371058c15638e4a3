import torch
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import Unpack

from tileweld._layer import Layer, Options
from tileweld.nn.base import Fused
from tileweld.operators.fft_conv import fft_conv_layer, run_fft_conv


class FFTConv(Fused):
    """FlashFFTConv: a circular convolution of `seqlen` points, which is causal where that is twice the length or None.

    The result has the input's type, whatever `dtype` is. A filter given here becomes the parameter `k`, which calls
    may then leave out; frozen, it keeps its spectra, for inputs up to half of `seqlen` or else its own length.
    """

    k: Tensor | None

    def __init__(
        self,
        seqlen: int | None = None,
        dtype: torch.dtype | None = None,
        use_32_butterfly: bool = True,
        *,
        k: Tensor | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options)
        self.seqlen = seqlen
        self.register_parameter("k", k if k is None or isinstance(k, nn.Parameter) else nn.Parameter(k))

    def forward(
        self, u: Tensor, k: Tensor | None = None, pregate: Tensor | None = None, postgate: Tensor | None = None
    ) -> Tensor:
        """`u` and the gates are [batch, channels, length], and `k` is [channels, taps]."""
        layer = self._frozen if k is None else None
        k = self.k if k is None else k
        if k is None:
            raise ValueError("expected a filter k, in the call or the constructor")
        length, taps, lead = u.shape[-1], k.shape[-1], 0
        if self.seqlen is not None and length + taps - 1 > self.seqlen:
            if length > self.seqlen or taps > self.seqlen:
                raise ValueError(f"u has {length} steps and k {taps} taps; expected at most seqlen, {self.seqlen}")
            lead = length - 1  # the last taps wrap around, into the future
            k = torch.cat([F.pad(k, (0, self.seqlen - taps))[:, self.seqlen - lead :], k], 1)
        if layer is None or lead > 0 or length > layer.options["max_length"] or u.shape[-2] != k.shape[0]:
            layer = fft_conv_layer(k, None, {"lead": lead, **self.options})
        return run_fft_conv(layer, u, pregate, postgate, None)

    def extra_repr(self) -> str:
        return f"seqlen={self.seqlen}"

    def _lasting_layer(self) -> Layer | None:
        if self.k is None:
            return None
        longest = self.k.shape[1] if self.seqlen is None else (self.seqlen + 1) // 2
        return fft_conv_layer(self.k, None, {"lead": 0, "max_length": longest, **self.options})
