"""Each client as docs/clients.md sets it up: a URL, a key, headers, and otherwise its defaults.

A function here takes the gateway's URL and any extra headers. It returns a function from a text to
the model's answer.
"""

from collections.abc import Callable
from typing import NamedTuple

from pydantic import BaseModel

from tests.clients.model import label_of
from tests.support.upstream import vector_of

KEY = "sk-a"
GPT, CLAUDE, EMBEDDER = "gpt-4o-mini", "claude-haiku-4-5", "text-embedding-3-small"
PROMPT = " ".join(f"Rule {n}: weigh what the buyer says about point {n}." for n in range(1, 41))


class Label(BaseModel):
    """The label that the rules give a review."""

    label: str


class Client(NamedTuple):
    connect: Callable
    # The gateway would tell this from the provider's host name.
    kind: str
    expected: Callable
    ignore_fields: str


CLIENTS: dict[str, Client] = {}


def client(kind, expected=label_of, ignore_fields=""):
    def register(connect):
        CLIENTS[connect.__name__] = Client(connect, kind, expected, ignore_fields)
        return connect

    return register


def user(text):
    return [{"role": "user", "content": text}]


def turns(text):
    return [{"role": "system", "content": PROMPT}, *user(text)]


def _openai(url, headers):
    from openai import OpenAI

    return OpenAI(base_url=f"{url}/v1", api_key=KEY, default_headers=headers)


def _anthropic(url, headers):
    from anthropic import Anthropic

    return Anthropic(base_url=url, api_key=KEY, default_headers=headers)


@client("openai", vector_of)
def openai_embeddings(url, headers):
    create = _openai(url, headers).embeddings.create
    return lambda text: create(model=EMBEDDER, input=text).data[0].embedding


@client("openai")
def openai_chat(url, headers):
    create = _openai(url, headers).chat.completions.create
    return lambda text: create(model=GPT, messages=turns(text)).choices[0].message.content


@client("openai")
def openai_chat_template(url, headers):
    create = _openai(url, headers).chat.completions.create

    def ask(text):
        reply = create(model=GPT, messages=user(f"{PROMPT}\n\nReview: {text}"))
        return reply.choices[0].message.content

    return ask


@client("openai")
def openai_chat_parse(url, headers):
    parse = _openai(url, headers).chat.completions.parse

    def ask(text):
        reply = parse(model=GPT, messages=turns(text), response_format=Label)
        return reply.choices[0].message.parsed.label

    return ask


@client("openai", ignore_fields="store")
def openai_responses_parse(url, headers):
    parse = _openai(url, headers).responses.parse

    def ask(text):
        reply = parse(model=GPT, instructions=PROMPT, input=text, text_format=Label)
        return reply.output_parsed.label

    return ask


@client("anthropic")
def anthropic_messages(url, headers):
    create = _anthropic(url, headers).messages.create
    shared = {"model": CLAUDE, "max_tokens": 1024, "system": PROMPT}
    return lambda text: create(**shared, messages=user(text)).content[0].text


@client("anthropic")
def anthropic_parse(url, headers):
    parse = _anthropic(url, headers).messages.parse
    shared = {"model": CLAUDE, "max_tokens": 1024, "system": PROMPT, "output_format": Label}
    return lambda text: parse(**shared, messages=user(text)).parsed_output.label


@client("anthropic")
def anthropic_forced_tool(url, headers):
    create = _anthropic(url, headers).messages.create
    shared = {"model": CLAUDE, "max_tokens": 1024, "system": PROMPT}
    shared["tools"] = [{"name": "record", "input_schema": Label.model_json_schema()}]
    shared["tool_choice"] = {"type": "tool", "name": "record"}
    return lambda text: create(**shared, messages=user(text)).content[0].input["label"]


@client("openai")
def instructor_openai(url, headers):
    import instructor

    create = instructor.from_openai(_openai(url, headers)).create
    return lambda text: create(model=GPT, messages=turns(text), response_model=Label).label


@client("anthropic")
def instructor_anthropic(url, headers):
    import instructor

    create = instructor.from_anthropic(_anthropic(url, headers)).create
    shared = {"model": CLAUDE, "max_tokens": 1024, "response_model": Label}
    return lambda text: create(**shared, messages=turns(text)).label


@client("openai")
def langchain_openai(url, headers):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=GPT, base_url=f"{url}/v1", api_key=KEY, default_headers=headers)
    structured = model.with_structured_output(Label)
    return lambda text: structured.invoke(turns(text)).label


@client("anthropic")
def langchain_anthropic(url, headers):
    from langchain_anthropic import ChatAnthropic

    model = ChatAnthropic(model=CLAUDE, base_url=url, api_key=KEY, default_headers=headers)
    structured = model.with_structured_output(Label)
    return lambda text: structured.invoke(turns(text)).label


@client("openai", vector_of)
def langchain_embeddings(url, headers):
    from langchain_openai import OpenAIEmbeddings

    # By default it downloads a tokenizer. tests/real covers the token lists that it then sends.
    options = {"default_headers": headers, "check_embedding_ctx_length": False}
    return OpenAIEmbeddings(
        model=EMBEDDER, base_url=f"{url}/v1", api_key=KEY, **options
    ).embed_query


@client("openai", ignore_fields="store")
def dspy_predict(url, headers):
    import dspy

    extra = {"extra_headers": headers} if headers else {}
    predict = dspy.Predict(dspy.Signature("review -> label", PROMPT))
    predict.set_lm(dspy.LM(f"openai/{GPT}", api_base=f"{url}/v1", api_key=KEY, **extra))
    return lambda text: predict(review=text).label


def _llamaindex(url, headers):
    from llama_index.llms.openai import OpenAI

    return OpenAI(model=GPT, api_base=f"{url}/v1", api_key=KEY, default_headers=headers)


@client("openai")
def llamaindex_complete(url, headers):
    model = _llamaindex(url, headers)
    return lambda text: model.complete(f"{PROMPT}\n\nReview: {text}").text


@client("openai")
def llamaindex_structured(url, headers):
    from llama_index.core import PromptTemplate

    model, template = _llamaindex(url, headers), PromptTemplate(PROMPT + "\n\nReview: {review}")
    return lambda text: model.structured_predict(Label, template, review=text).label


@client("openai", vector_of)
def llamaindex_embeddings(url, headers):
    from llama_index.embeddings.openai import OpenAIEmbedding

    model = OpenAIEmbedding(api_base=f"{url}/v1", api_key=KEY, default_headers=headers)
    return model.get_query_embedding


def _cohere_options(headers):
    options = {"request_options": {"additional_headers": headers}} if headers else {}
    return {"model": "embed-v4.0", "input_type": "search_query", **options}


@client("cohere", vector_of)
def cohere_v1(url, headers):
    import cohere

    embed = cohere.Client(KEY, base_url=url).embed
    return lambda text: embed(texts=[text], **_cohere_options(headers)).embeddings[0]


@client("cohere", vector_of)
def cohere_v2(url, headers):
    import cohere

    embed = cohere.ClientV2(KEY, base_url=url).embed
    return lambda text: embed(texts=[text], **_cohere_options(headers)).embeddings.float_[0]


@client("gemini", vector_of)
def google_genai(url, headers):
    from google import genai

    sdk = genai.Client(api_key=KEY, http_options={"base_url": url, "headers": headers})

    def ask(text):
        reply = sdk.models.embed_content(model="gemini-embedding-001", contents=text)
        return reply.embeddings[0].values

    return ask
