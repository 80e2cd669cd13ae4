"""Answer questions about a folder of documents: one streamed, then several at once."""

import asyncio
from pathlib import Path

from llama_index.core import Settings, SimpleDirectoryReader, VectorStoreIndex
from llama_index.embeddings.huggingface import HuggingFaceEmbedding

from llama_index.llms.pagedllm import PagedLLM

Settings.llm = PagedLLM(max_new_tokens=32)
Settings.embed_model = HuggingFaceEmbedding("sentence-transformers/all-MiniLM-L6-v2")

folder = Path(__file__).parent.parent / "documents"
# By default each document's whole path goes into the prompt.
documents = SimpleDirectoryReader(folder, file_metadata=lambda path: {"file_name": Path(path).name}).load_data()
index = VectorStoreIndex.from_documents(documents)

index.as_query_engine(streaming=True, similarity_top_k=1).query("Where is the library?").print_response_stream()
print()


async def ask_together(questions):
    engine = index.as_query_engine(similarity_top_k=1)
    return await asyncio.gather(*(engine.aquery(question) for question in questions))


questions = ["How long does the ferry crossing take?", "How much does a ferry ticket cost?", "茶馆几点开门？"]
for question, answer in zip(questions, asyncio.run(ask_together(questions)), strict=True):
    print(f"{question} [{answer.source_nodes[0].metadata['file_name']}] {answer}")
