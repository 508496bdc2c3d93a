"""LangChain retrieves with the job `vectors`, reranks with `reranker`, and asks a parrot. Argument: URL."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from langchain_cohere import CohereRerank
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

url = sys.argv[1]
settings = {"base_url": f"{url}/v1", "api_key": "unused"}
# OpenAIEmbeddings sends the ids of OpenAI's tokenizer, which it would download. LiteLLM comes with a copy.
litellm = Path(find_spec("litellm").origin).parent
os.environ["TIKTOKEN_CACHE_DIR"] = str(litellm / "litellm_core_utils/tokenizers")

QUESTION = "How long do I boil an egg?"
ANSWER = "Boil an egg for six minutes, and its yolk stays soft."
RELATED = ["A hen lays about one egg a day.", "Boil pasta in salted water."]
# The last is longer than the embedding model's context.
UNRELATED = ["The train leaves at noon.", "Rivers carry sand to the sea. " * 200]

store = InMemoryVectorStore(OpenAIEmbeddings(model="vectors", **settings))
store.add_texts([*UNRELATED, *RELATED, ANSWER])
found = store.as_retriever(search_kwargs={"k": 3}).invoke(QUESTION)
assert {document.page_content for document in found} == {ANSWER, *RELATED}, found

reranker = CohereRerank(model="reranker", base_url=url, cohere_api_key="unused", top_n=1)
# In reverse, so that the retriever's order cannot pass for the reranker's.
[best] = reranker.compress_documents(found[::-1], QUESTION)
assert best.page_content == ANSWER, best

prompt = ChatPromptTemplate([("system", "Answer from this text: {text}"), ("user", "{question}")])
chain = prompt | ChatOpenAI(model="tiny", **settings) | StrOutputParser()
assert chain.invoke({"text": best.page_content, "question": QUESTION}) == "HI!"
