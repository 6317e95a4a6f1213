"""Runs the manual's recipe on a task of verifiers. This runs in verifiers' own environment, and prints the reward."""

import asyncio
import json
import sys
import types

import verifiers.v1 as vf

recipe, base_url, fields = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])


class Typo(vf.Task):
    async def setup(self, trace, runtime):
        await runtime.run(["cp", "-r", f"{fields['folder']}/.", "."], {})

    @vf.reward
    async def fixed(self, trace, runtime):
        return float((await runtime.run(["sh", "-c", fields["check"]], {})).exit_code == 0)

    @vf.metric
    async def judged(self, trace):
        judge = vf.Judge(vf.JudgeConfig(model="judge", base_url=base_url, api_key_var="UNUSED"))
        return len((await judge.complete("Give a second opinion.", trace=trace)).text)


names = {}
exec(recipe, names)
episode, task = types.SimpleNamespace(base_url=base_url), Typo(vf.TaskData(prompt=fields["prompt"]))
print(asyncio.run(names["verifiers"](episode, task)))
