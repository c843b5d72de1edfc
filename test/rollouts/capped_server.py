"""Serves two episodes with little memory to spare, until its input ends. Prints their URL and keys."""

import json
import pickle
import resource
import sys

import psutil
import scripted
from chat_parts import chat, episode_of, user

from torchrl_vllm import EnginePool

with EnginePool(pickle.loads(bytes.fromhex(sys.argv[1])), tokenizer=scripted.tokenizer()) as pool:
    url, episodes = pool.serve(), [episode_of(pool, max_tokens=1) for _ in range(2)]
    chat(episodes[0], [user("<s>")])  # Its threads and imports come before the cap.
    cap = psutil.Process().memory_info().data + (400 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    print(json.dumps([url, *(episode.api_key for episode in episodes)]), flush=True)
    sys.stdin.read()
