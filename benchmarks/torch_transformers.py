"""transformers' BERT and T5, and its GPT-2 and Llama with peft's LoRA on a bf16 base.

Each block is compiled, and so is the LM head with the loss. Vocabularies are padded as jaxmp's are.
"""

import torch
import transformers
from torch import nn
from torch.nn import functional

from torch_compiler import OPTIONS, compiled

# In GPT-2 the query, key and value are one layer.
LORA_MODULES = {
    "gpt": {"output": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
    | dict.fromkeys(("query", "key", "value"), "attn.c_attn"),
    "llama": {name: f"{name[0]}_proj" for name in ("query", "key", "value", "output")}
    | {name: f"{name}_proj" for name in ("gate", "up", "down")},
}


def cross_entropy(logits, targets):
    return functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())


def sizes(config, layers):
    return {
        "vocab_size": -(-config.vocab_size // 128) * 128,
        "num_hidden_layers": layers,
        "hidden_size": config.hidden,
        "num_attention_heads": config.heads,
        "use_cache": False,
    }


def compile_each(blocks):
    for block in blocks:
        block.compile(**OPTIONS)


class BERT(nn.Module):
    """Runs the LM head only at the masked positions, and learns the sentence order, like jaxmp."""

    def __init__(self, job, layers):
        super().__init__()
        config = transformers.BertConfig(
            **sizes(job.model, layers),
            intermediate_size=job.model.mlp_width,
            hidden_dropout_prob=job.model.dropout,
            attention_probs_dropout_prob=job.model.attention_dropout,
        )
        self.model = transformers.BertForPreTraining(config)
        compile_each([self.model.bert.embeddings, *self.model.bert.encoder.layer])

    @compiled
    def loss(self, hidden, pooled, positions, targets, order):
        logits, order_logits = self.model.cls(
            hidden.take_along_dim(positions[..., None], 1), pooled
        )
        return cross_entropy(logits, targets) + cross_entropy(order_logits, order)

    def forward(self, ids, token_type_ids, target_positions, targets, sentence_order):
        hidden, pooled = self.model.bert(ids, token_type_ids=token_type_ids)[:2]
        return self.loss(hidden, pooled, target_positions, targets, sentence_order)


class T5(nn.Module):
    def __init__(self, job, layers):
        super().__init__()
        if job.model.dropout != job.model.attention_dropout:
            raise ValueError("transformers' T5 has one rate for all dropout. Give both the same.")
        config = transformers.T5Config(
            **sizes(job.model, layers),
            num_decoder_layers=layers,
            d_kv=job.model.hidden // job.model.heads,
            d_ff=job.model.mlp_width,
            dropout_rate=job.model.dropout,
        )
        self.model = transformers.T5ForConditionalGeneration(config)
        for stack in (self.model.encoder, self.model.decoder):
            first = stack.block[0].layer[0].SelfAttention
            first.__class__ = WithContiguousBias
            compile_each(stack.block)

    @compiled
    def loss(self, hidden, targets):
        return cross_entropy(self.model.lm_head(hidden * hidden.shape[-1] ** -0.5), targets)

    def forward(self, encoder_ids, decoder_ids, targets):
        source = self.model.encoder(encoder_ids)[0]
        return self.loss(self.model.decoder(decoder_ids, encoder_hidden_states=source)[0], targets)


class WithContiguousBias(transformers.models.t5.modeling_t5.T5Attention):
    """transformers' own bias is a transposed view, which none of SDPA's fused kernels takes."""

    def compute_bias(self, *args, **kwargs):
        return super().compute_bias(*args, **kwargs).contiguous()


class LoRA(nn.Module):
    """Has fp32 adapters under autocast, as peft makes them."""

    def __init__(self, job, layers):
        import peft  # It takes seconds, which the other models need not wait for.

        super().__init__()
        model, is_gpt = job.model, job.model.family == "gpt"
        if is_gpt:
            config = transformers.GPT2Config(
                **sizes(model, layers),
                n_positions=model.sequence_length,
                activation_function="gelu_pytorch_tanh",
                resid_pdrop=model.dropout,
                embd_pdrop=model.dropout,
                attn_pdrop=model.attention_dropout,
            )
        else:
            config = transformers.LlamaConfig(
                **sizes(model, layers),
                intermediate_size=model.mlp_width,
                num_key_value_heads=model.kv_heads,
                tie_word_embeddings=model.tie_embeddings,
            )
        self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        modules = {LORA_MODULES[model.family][target] for target in job.lora.targets}
        lora = peft.LoraConfig(
            r=job.lora.rank,
            lora_alpha=job.lora.alpha,
            target_modules=modules,
            fan_in_fan_out=is_gpt,
        )
        peft.get_peft_model(self.model, lora)
        compile_each(self.model.transformer.h if is_gpt else self.model.model.layers)

    @compiled
    def loss(self, hidden, targets):
        return cross_entropy(self.model.lm_head(hidden), targets)

    def forward(self, ids, targets):
        return self.loss(self.model.base_model(ids)[0], targets)


def build(job, shallow):
    kind = LoRA if job.lora else {"bert": BERT, "t5": T5}[job.model.family]
    # The first block differs: it makes T5's position bias, and under LoRA its input is frozen.
    return kind(job, 2 if shallow else job.model.layers)
