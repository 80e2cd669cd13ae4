"""A RAG chain over a folder of documents: batched, streamed and asynchronous."""

import asyncio
from pathlib import Path

from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_huggingface import HuggingFaceEmbeddings

from langchain_pagedllm import PagedLLM

texts = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parents[1].glob("documents/*.txt"))]
embeddings = HuggingFaceEmbeddings(model_name="sentence-transformers/all-MiniLM-L6-v2")
retriever = InMemoryVectorStore.from_texts(texts, embeddings).as_retriever(search_kwargs={"k": 1})

chain = (
    {"context": retriever | (lambda found: found[0].page_content), "question": RunnablePassthrough()}
    | ChatPromptTemplate([("system", "Answer from this text:\n{context}"), ("human", "{question}")])
    | PagedLLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_tokens=24)
    | StrOutputParser()
)

questions = ["How long does the ferry crossing take?", "On which street is the library?", "茶馆几点开门？"]
for question, answer in zip(questions, chain.batch(questions), strict=True):
    print(question, answer)

for piece in chain.stream("How much is a ferry ticket?"):
    print(piece, end="", flush=True)
print()


async def ask_all():
    calls = map(chain.ainvoke, ["On which day is the library closed?", "Which pier does the ferry leave from?"])
    print(*await asyncio.gather(*calls), sep="\n")


asyncio.run(ask_all())
