"""Three questions about one picture, which is preprocessed and encoded once, beside a request that has none."""

from PIL import Image, ImageDraw

from pagedllm import LLM, SamplingParams

picture = Image.new("RGB", (256, 256), "white")
ImageDraw.Draw(picture).ellipse((48, 48, 208, 208), "red")

questions = ["What colour is the shape?", "What shape is this?", "What colour is the background?"]
chats = [
    [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": question}]}]
    for question in questions
]
chats.append([{"role": "user", "content": "What is the capital of France?"}])

# Without splitting, this model sees a picture as one tile and not as 17.
with LLM(
    "HuggingFaceTB/SmolVLM-256M-Instruct", dtype="float32", mm_processor_kwargs={"do_image_splitting": False}
) as llm:
    for output in llm.chat(chats, SamplingParams(temperature=0, max_tokens=12)):
        print(output.outputs[0].text.strip(), f"({output.num_cached_tokens} prompt tokens were cached)")
