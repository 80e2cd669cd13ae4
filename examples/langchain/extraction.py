"""Extraction into a Pydantic class. A grammar holds each answer to the schema, and the texts run as one batch."""

from pydantic import BaseModel

from langchain_pagedllm import ChatPagedLLM


class Person(BaseModel):
    name: str
    age: int


extract = ChatPagedLLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_tokens=48).with_structured_output(Person)

for person in extract.batch(["Maria is 34 years old.", "Tom is 7 years old."]):
    print(repr(person))
