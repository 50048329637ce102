"""The DSpark drafter: stock Qwen3 layers over blocks of mask tokens, a Markov head and a confidence head.

Parameter names are those of SGLang's `Qwen3DSparkModel`. The embedding and the output head are the target's.
"""

import torch
from torch import Tensor, nn
from transformers import DynamicCache, Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import (
    Qwen3DecoderLayer,
    Qwen3RMSNorm,
    Qwen3RotaryEmbedding,
    apply_rotary_pos_emb,
)


class Drafter(nn.Module):
    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        config._attn_implementation = "sdpa"
        self.config = config
        width, rank = config.hidden_size, config.markov_rank
        self.fc = nn.Linear(len(config.target_layer_ids) * width, width, bias=False)
        self.hidden_norm = Qwen3RMSNorm(width, config.rms_norm_eps)
        self.layers = nn.ModuleList(Qwen3DecoderLayer(config, n) for n in range(config.num_hidden_layers))
        self.norm = Qwen3RMSNorm(width, config.rms_norm_eps)
        self.rotary_emb = Qwen3RotaryEmbedding(config)
        self.markov_head = MarkovHead(config.vocab_size, rank) if rank else None
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(width + rank, 1)})

    def forward(self, ids: Tensor, taps: Tensor, anchors: Tensor, embedding: nn.Module) -> Tensor:
        """States [anchor, slot, width]; slot k of the block at position a stands for token a + k + 1.

        `taps` [position, taps * width] are the target's hidden states for `ids`. A block sees those before its anchor.
        """
        # In DFlash's layout the anchor's own row predicts nothing, so a block has one row more.
        rows = self.config.block_size + (not self.config.sample_from_anchor)
        owners = anchors.repeat_interleave(rows)
        positions = (anchors[:, None] + torch.arange(rows, device=ids.device)).flatten()
        tokens = torch.where(positions == owners, ids[owners], self.config.mask_token_id)
        states = embedding(tokens)[None].to(self.fc.weight.dtype)

        cache = self._context(taps)
        rotation = self.rotary_emb(states, positions[None])
        masks = {kind: self._visible(kind, len(taps), positions, owners) for kind in set(self.config.layer_types)}
        for layer, kind in zip(self.layers, self.config.layer_types, strict=True):
            states = layer(states, attention_mask=masks[kind], position_embeddings=rotation, past_key_values=cache)
        return self.norm(states).view(len(anchors), rows, -1)[:, -self.config.block_size :]

    def predict(self, states: Tensor, previous: Tensor, head: nn.Module) -> tuple[Tensor, Tensor]:
        """Each slot's logits and the logit of its being accepted, given the token before it."""
        logits = head(states)
        if self.markov_head is not None:
            latent = self.markov_head.markov_w1(previous)
            logits = torch.addmm(logits, latent, self.markov_head.markov_w2.weight.T)
            states = torch.cat([states, latent], -1)
        return logits.float(), self.confidence_head["proj"](states).float().squeeze(-1)

    def _context(self, taps: Tensor) -> DynamicCache:
        """Every layer's keys and values for the target's states."""
        context = self.hidden_norm(self.fc(taps.to(self.fc.weight.dtype)))[None]
        rotation = self.rotary_emb(context, torch.arange(len(taps), device=taps.device)[None])
        cache, shape = DynamicCache(), (1, len(taps), -1, self.config.head_dim)
        for number, attention in enumerate(layer.self_attn for layer in self.layers):
            keys = attention.k_norm(attention.k_proj(context).view(shape)).transpose(1, 2)
            values = attention.v_proj(context).view(shape).transpose(1, 2)
            cache.update(apply_rotary_pos_emb(keys, keys, *rotation)[1], values, number)
        return cache

    def _visible(self, kind: str, length: int, positions: Tensor, owners: Tensor) -> Tensor:
        """Which of the context and the blocks each row attends to. As in SGLang, sliding layers default to causal."""
        context = torch.arange(length, device=positions.device)
        visible = torch.cat([context < owners[:, None], owners == owners[:, None]], 1)
        distance = positions[:, None] - torch.cat([context, positions])
        sliding, causal = kind == "sliding_attention", getattr(self.config, "is_causal", None)
        if sliding:
            visible &= distance < self.config.sliding_window
        if sliding if causal is None else causal:
            visible &= distance >= 0
        return visible[None, None]


class MarkovHead(nn.Module):
    """A low-rank table of which token follows which. It starts at zero, so adding it to a backbone changes nothing."""

    def __init__(self, vocabulary: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocabulary, rank)
        self.markov_w2 = nn.Linear(rank, vocabulary, bias=False)
        nn.init.zeros_(self.markov_w2.weight)
