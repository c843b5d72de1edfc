"""A verifiers environment. Its own harnesses install their programs from the network, so this one brings its loop."""

import json

import openai
import verifiers.v1 as vf

__all__ = ["LookupHarness", "LookupTaskset"]
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "A tool.", "parameters": SCHEMA}}]


class LookupTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=1.0)
    async def reward(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == "It is 4711.")


class LookupTaskset(vf.Taskset[LookupTask, vf.TasksetConfig]):
    def load(self):
        return [LookupTask(vf.TaskData(prompt="Go."), self.config.task)]


class LookupHarness(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data, **_):
        messages = [{"role": "user", "content": data.prompt}]
        async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            for _ in range(2):
                reply = await client.chat.completions.create(model=ctx.model, messages=messages, tools=TOOLS)
                messages.append(message := reply.choices[0].message)
                for call in message.tool_calls or ():
                    result = 4710 + json.loads(call.function.arguments)["x"]
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")
