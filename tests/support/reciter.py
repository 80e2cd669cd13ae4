"""A model that writes a given reply to a prompt of any length: each of its tokens depends only on the one before."""

import itertools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from pagedllm import LLM
from tiny import BOS, EOS

THOUGHT = ("<think>", "Two and", " two.", "</think>")
_MARKERS = ["<think>", "</think>"]
# With thinking off, the prompt ends in "</think>", so the model goes on from there.
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def parts(*pieces):
    """The model and its tokenizer. Each piece is one token, and no two may be the same."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = [to_bytes.pre_tokenize_str(piece)[0][0] for piece in pieces]
    words = ["<pad>", "<s>", "</s>", *sorted(to_bytes.alphabet()), *(word for word in spelled if word not in _MARKERS)]
    # Without merges, no prompt holds a piece.
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(dict.fromkeys(words))}, []))
    core.pre_tokenizer, core.decoder = to_bytes, decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", chat_template=_TEMPLATE
    )
    tokenizer.add_tokens(_MARKERS)

    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokenizer), "n_embd": 64, "n_layer": 1, "n_head": 4, "n_positions": 4096}
    model = GPT2LMHeadModel(GPT2Config(**sizes, tie_word_embeddings=False, bos_token_id=BOS, eos_token_id=EOS)).eval()
    head, embeddings = model.lm_head.weight.data, model.transformer.wte.weight.data
    head[:] = 8 * torch.nn.functional.normalize(torch.randn_like(head))
    reply = tokenizer.convert_tokens_to_ids(spelled)
    embeddings[:] = head[reply[0]]
    for token, following in itertools.pairwise([*reply, EOS]):
        embeddings[token] = head[following]
    return model, tokenizer


def llm(*pieces):
    return LLM(*parts(*pieces))


def saved(folder, *pieces):
    for part in parts(*pieces):
        part.save_pretrained(folder)
    return str(folder)
