"""Patches that let SGLang's own DSpark loader, proposer and verifier run on a CPU."""


class NotCpu:
    """The server's arguments, naming a device that DSpark's check accepts."""

    device = "xpu"

    def __init__(self, view):
        self._view = view

    def __getattr__(self, name):
        return getattr(self._view, name)


def pass_the_device_check(hook):
    handle, view = hook._handle_dspark, hook.resolving_view

    def handle_on_cpu(args):
        hook.resolving_view = lambda args: NotCpu(view(args))
        try:
            handle(args)
        finally:
            hook.resolving_view = view

    hook._handle_dspark = handle_on_cpu


def allow_native_attention(choices):
    choices.DRAFT_ATTENTION_BACKEND_CHOICES.append("torch_native")


def verify_as_extend(module):
    """Checking a block of draft tokens is extending each sequence by that block."""
    torch, extend = module.torch, module.TorchNativeAttnBackend.forward_extend

    def extend_or_verify(self, q, k, v, layer, forward_batch, save_kv_cache=True):
        batch = forward_batch
        if not batch.forward_mode.is_target_verify():
            return extend(self, q, k, v, layer, batch, save_kv_cache)
        saved = batch.seq_lens, batch.extend_prefix_lens, batch.extend_seq_lens
        width = torch.full_like(batch.seq_lens, q.shape[0] // len(batch.seq_lens))
        batch.seq_lens, batch.extend_prefix_lens, batch.extend_seq_lens = batch.seq_lens + width, batch.seq_lens, width
        try:
            return extend(self, q, k, v, layer, batch, save_kv_cache)
        finally:
            batch.seq_lens, batch.extend_prefix_lens, batch.extend_seq_lens = saved

    module.TorchNativeAttnBackend.forward_extend = extend_or_verify
    torch.Tensor.record_stream = lambda self, stream: None


def skip_the_copy_kernel(module):
    module.MHATokenToKVPool._init_kv_copy_and_warmup = lambda self: None  # only tree drafts move rows of the cache


# SGLang's unfused torch paths, because Triton's interpreter gives NaN on these bf16 kernels.
def unfuse_the_cache_write(module):
    module.DSparkDraftMixin._fused_kv_write_bundle = lambda self, pool: None


def unfuse_the_rotation(module):
    module.DFlashAttention.use_table_qk_norm_rope = property(lambda self: False, lambda self, value: None)


PATCHES = {
    "sglang.srt.arg_groups.choices": allow_native_attention,
    "sglang.srt.arg_groups.speculative_hook": pass_the_device_check,
    "sglang.srt.layers.attention.torch_native_backend": verify_as_extend,
    "sglang.srt.mem_cache.memory_pool": skip_the_copy_kernel,
    "sglang.srt.models.dflash": unfuse_the_rotation,
    "sglang.srt.models.dspark": unfuse_the_cache_write,
}
