"""The providers' Batch APIs, by the values of BATCH_API."""

from gateway.jobs.providers.anthropic import Anthropic
from gateway.jobs.providers.base import Provider
from gateway.jobs.providers.openai import OpenAI

PROVIDERS: dict[str, type[Provider]] = {"openai": OpenAI, "anthropic": Anthropic}
