"""Tiny random image-text models with real processors, and what stock transformers answers with them."""

import base64
import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import pictures
import tiny

KINDS = ("llava", "idefics3", "gemma3")
# Like LLaVA's, it writes no BOS and reads only parts. Its tokenizer has another template.
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'image' %}<image>{% else %}{{ part.text }}|{% endif %}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_SIDE = pictures.SIDE


def build(kind="llava"):
    """The model and its processor. All of them take `<image>` for an image."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    model = pictures.build(kind, vocab_size=272)
    model.generation_config.update(eos_token_id=None, pad_token_id=tiny.PAD, do_sample=False)
    square = {"height": _SIDE, "width": _SIDE}
    if kind == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": _SIDE}, crop_size=square)
        processor = transformers.LlavaProcessor(
            images, tokenizer, pictures.PATCH, "default", _TEMPLATE, num_additional_image_tokens=1
        )
    elif kind == "idefics3":
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        tokenizer.add_tokens(["<global-img>", *tiles], special_tokens=True)
        sizes = {"size": {"longest_edge": 2 * _SIDE}, "max_image_size": {"longest_edge": _SIDE}}
        try:
            images = transformers.Idefics3ImageProcessorPil(**sizes)
        except ImportError:
            pytest.skip("in this transformers, Idefics 3's processor needs torchvision")
        processor = transformers.Idefics3Processor(images, tokenizer, 4, "<s>" + _TEMPLATE)
    else:
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))  # tied, it repeats a token
        tokenizer.add_tokens(["<soft>", "<end>"], special_tokens=True)
        named = {"boi_token": "<image>", "image_token": "<soft>", "eoi_token": "<end>"}
        tokenizer._set_model_specific_special_tokens(named)
        images = transformers.Gemma3ImageProcessorPil(size=square)
        processor = transformers.Gemma3Processor(images, tokenizer, "<s>" + _TEMPLATE, 4)
    model.config.image_token_id = tokenizer.convert_tokens_to_ids("<soft>" if kind == "gemma3" else "<image>")
    if kind == "idefics3":
        model.model.image_token_id = model.config.image_token_id
    return model, processor


def picture(seed, width=24, height=20):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, form="PNG", **more):
    file = io.BytesIO()
    image.save(file, form, **more)
    return file.getvalue()


def encoded(image):
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{encoded(image)}"


def turn(*items, role="user"):
    """A message in transformers' form, of texts, images and parts."""
    parts = [
        x
        if isinstance(x, dict)
        else {"type": "text", "text": x}
        if isinstance(x, str)
        else {"type": "image", "image": x}
        for x in items
    ]
    return {"role": role, "content": parts}


def inputs_of(processor, messages, **arguments):
    settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(messages, **settings, processor_kwargs=arguments)


def stock(model, inputs, count=8):
    """The prompt's tokens, and the answer's."""
    length = inputs["input_ids"].shape[1]
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False, backend="transformers")[0].tolist()
    return tokens[:length], tokens[length:]


def stock_text(model, processor, messages, count=8):
    tokens = stock(model, inputs_of(processor, messages), count)[1]
    return processor.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")  # a character that is cut is dropped


def tokens_of(output):
    return output.prompt_token_ids, output.outputs[0].token_ids
