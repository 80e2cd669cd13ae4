"""Extract a Pydantic object from text. The model can write only JSON that fits the class."""

from llama_index.core import PromptTemplate
from pydantic import BaseModel, Field

from llama_index.llms.pagedllm import PagedLLM


class Person(BaseModel):
    name: str = Field(max_length=30)
    age: int = Field(ge=0, le=120)


prompt = PromptTemplate("Extract the person from this text: {text}")
print(repr(PagedLLM().structured_predict(Person, prompt, text="Maria is 34 years old and lives in Lisbon.")))
