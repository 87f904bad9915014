"""A worker extension that reports how a model's matrices are held and multiplied."""

from collections import Counter

from tools.kernels.executor import Executor


class Probe:
    def take_launch_counts(self):
        executor = Executor()
        counts = [executor.launches(k) for k in ("weight_only_matmul", "expert_matmul")]
        executor.reset()
        return counts

    def kernel_classes(self):
        """How many layers each class of kernel serves."""
        names = Counter()
        # A set, since a LoRA layer shares the method of the layer that it wraps.
        for method in {
            getattr(m, "quant_method", None) for m in self.get_model().modules()
        }:
            if kernel := getattr(method, "moe_kernel", None):
                names[type(kernel.fused_experts).__name__] += 1
            elif kernel := getattr(method, "kernel", None):
                names[type(kernel).__name__] += 1
        return dict(names)

    def key_scales(self):
        layers = self.get_model().modules()
        return [each._k_scale.item() for each in layers if hasattr(each, "_k_scale")]

    def erase_weights(self):
        for parameter in self.get_model().parameters():
            parameter.data.zero_()
