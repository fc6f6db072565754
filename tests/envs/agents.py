"""Agents as users write them, on the official client."""

import contextlib
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

client = openai.OpenAI(max_retries=0)  # built on import, before any episode has a key


def ask(messages, client=client, **options):
    done = client.chat.completions.create(model="gpt-4o", messages=messages, **options)
    return done.choices[0].message


def user(text):
    return {"role": "user", "content": text}


def vowels(text):
    return sum(map(text.count, "aeiou"))


def like_vowels(prompt):
    """The loop of `user_code.Vowels`."""
    messages, reward = [user(f"{prompt} number {random.randrange(1000)}")], 0
    for turn in (1, 2, 3):
        text = ask(messages, temperature=0).content
        observation = f"turn {turn}: " + "the sea " * (len(text) % 9)
        messages += [{"role": "assistant", "content": text}, user(observation)]
        reward += vowels(text)
    return reward


def compacting(prompt):
    """Two calls, and then two more that start from a summary."""
    messages = [user(prompt)]
    for _ in range(2):
        messages += [ask(messages), user("go on")]
    messages = [user(f"so far: {messages[-2].content[:5]}")]
    for _ in range(2):
        messages += [ask(messages), user("and then")]
    return vowels(messages[-2].content)


def parallel(prompt):
    with ThreadPoolExecutor(3) as threads:
        replies = threads.map(lambda n: ask([user(f"{prompt} {n} " * 6)]).content, range(3))
    return "<i>" + "|".join(replies)


async def responding(prompt, base_url, api_key, model):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as own:
        first = await own.responses.create(model=model, input=prompt, max_output_tokens=3)
        history = [user(prompt), *first.output, user("more")]
        events = await own.responses.create(model=model, input=history, stream=True)
        return vowels([event async for event in events][-1].response.output_text)


def faulty(prompt, fault):
    if fault == "silent":
        return 1.0
    ask([user(prompt)])
    if fault == "hang":
        time.sleep(1000)
    if fault == "exit":
        os._exit(1)
    if fault == "raise":
        raise KeyError("lost")
    while fault == "endless":
        ask([user(prompt)])
    while fault == "stubborn":
        with contextlib.suppress(openai.BadRequestError):
            ask([user(prompt)])
    if fault == "overlong":
        try:
            ask([user("the sea " * 5000)])
        except openai.BadRequestError as error:
            return float(error.code == "context_length_exceeded")
    return {"a dict"} if fault == "result" else 1.0


def with_old_key(prompt):
    """1 if the key of the episode before this one is refused."""
    file = Path("key")
    old = file.read_text() if file.exists() else "none"
    file.write_text(os.environ["OPENAI_API_KEY"])
    ask([user(prompt)])
    try:
        ask([user(prompt)], client.with_options(api_key=old))
    except openai.AuthenticationError:
        return 1
    return 0


def relaying(messages):
    return ask(messages).content


def looking(messages, other):
    """It goes on twice from its first reply, then adds an image, and then swaps the first one."""
    first = [*messages, ask(messages).model_dump(exclude_none=True), user("go on")]
    longer = [*first, ask(first), user([other, {"type": "text", "text": "and this <image>"}])]
    longest = [*longer, ask(longer), user("so")]
    ask(longest)
    ask(first)
    parts = [other if part["type"] == "image_url" else part for part in messages[0]["content"]]
    return ask([user(parts), *first[1:]]).content


def telling(question, key="none"):
    ask([user(f"{question} {key}")])
    return key[::-1]


def impatient(prompt):
    """It gives up on its second call, which the test holds back until then, and asks again."""
    messages = [user(prompt)]
    messages += [ask(messages), user("go on")]
    with contextlib.suppress(openai.APITimeoutError):
        ask(messages, timeout=1)
    while not Path("freed").exists():
        time.sleep(0.02)
    return ask(messages, max_tokens=2).content


if __name__ == "__main__":
    import json

    print("starting")
    count = vowels(ask([user(json.load(sys.stdin)["prompt"])]).content) + 100
    print(count if sys.argv[1] == "reward" else json.dumps(str(count)))
