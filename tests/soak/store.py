"""Kills a loaded server again and again, and checks that no acknowledged response is lost.

python -m tests.soak.store [--kills 20]
"""

import argparse
import http.client
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.checkpoints import save_checkpoint
from tests.support.serving import KEY, OTHER_KEY, Server, eventually

CLIENTS = 8
TURNS = 6  # the length of a conversation
MIN_RESPONSES_PER_RUN = 24  # acknowledged responses before a kill
MAX_RESPONSES_PER_RUN = 500  # for each client


class Conversations:
    """One client. It goes on with its conversation after each restart."""

    def __init__(self, number):
        self.key = (KEY, OTHER_KEY)[number % 2]
        self.streams = number % 4 > 1
        self.acknowledged = []

    def talk(self, server):
        """Returns whether the kill cut a request off."""
        for _ in range(MAX_RESPONSES_PER_RUN):
            previous = self.acknowledged[-1] if len(self.acknowledged) % TURNS else None
            try:
                reply = server.post(
                    "/v1/responses",
                    key=self.key,
                    input=f"Turn {len(self.acknowledged)}. " * 8,
                    previous_response_id=previous and previous["id"],
                    max_output_tokens=2,
                    stream=self.streams,
                )
            except (OSError, http.client.HTTPException) as error:
                return not isinstance(error, ConnectionRefusedError)
            assert reply.status == 200, reply.text
            response = reply.events[-1]["response"] if self.streams else reply.json
            assert response["store"], response
            if previous:
                assert response["usage"]["input_tokens"] > previous["usage"]["input_tokens"]
            self.acknowledged.append(response)
        return False

    def count_lost(self, server):
        def is_kept(response):
            return server.get(f"/v1/responses/{response['id']}", key=self.key).json == response

        return sum(not is_kept(response) for response in self.acknowledged)


def soak(server, kills):
    clients, cut = [Conversations(number) for number in range(CLIENTS)], 0

    def count():
        return sum(len(client.acknowledged) for client in clients)

    with ThreadPoolExecutor(CLIENTS) as pool:
        for kill in range(1, kills + 1):
            server.start()
            wanted = count() + MIN_RESPONSES_PER_RUN
            talks = [pool.submit(client.talk, server) for client in clients]
            is_loaded = eventually(lambda wanted=wanted: count() >= wanted)
            time.sleep(random.uniform(0, 0.3))
            server.process.kill()  # the kernel then kills the engine
            server.process.wait()
            cut += sum(talk.result() for talk in talks)
            assert is_loaded, server.log[-4000:]
            print(f"kill {kill}: {count()} acknowledged", flush=True)
    server.start()
    lost = sum(client.count_lost(server) for client in clients)
    print(f"{kills} kills cut {cut} requests off, and lost {lost} of {count()} acknowledged ones.")
    return lost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kills = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as model:
        save_checkpoint(Path(model), "llama")
        with Server(model, responses={"store_path": "responses.db"}) as server:
            return 1 if soak(server, kills) else 0


if __name__ == "__main__":
    sys.exit(main())
