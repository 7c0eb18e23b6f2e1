"""The pipeline that the image serves. Replace it with yours."""

from lazybridge_worker import Agent, LLMEngine

writer = Agent(engine=LLMEngine("claude-haiku-4-5", system="Write a short brief on the topic."), name="writer")
editor = Agent(engine=LLMEngine("claude-haiku-4-5", system="Tighten this brief."), name="editor")
brief = Agent.chain(writer, editor, name="brief")
