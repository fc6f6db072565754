"""Staleness 1 against 0 on the demo, with an HTTP reward as slow as the rest of a step."""

import argparse
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import fmean

from running import metrics, ray_rlhf


class Slow(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        time.sleep(self.server.seconds)
        self.send_response(200)
        self.end_headers()
        rewards = [text.count("e") for text in asked["responses"]]
        self.wfile.write(json.dumps({"rewards": rewards}).encode())

    def log_message(self, *_):
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--out", type=Path, default="runs/overlap")
    args = parser.parse_args()
    server = ThreadingHTTPServer(("127.0.0.1", 0), Slow)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    reward = f"rewards=[{{type: http, url: 'http://127.0.0.1:{server.server_port}'}}]"
    shared = reward, "data.eval=null", "train.resume=false", f"output_dir={args.out}"

    def seconds_a_step(wait, lag, steps):
        """Without the first step, and the last, which has nothing left to overlap with."""
        server.seconds = wait
        own = f"rollout.max_staleness={lag}", f"train.steps={steps}"
        ray_rlhf("train", "demo", *shared, *own, *args.overrides)
        return fmean(line["time/step"] for line in metrics(args.out)[1:-1])

    wait = seconds_a_step(0, lag=0, steps=5)
    in_turn, overlapped = seconds_a_step(wait, 0, steps=6), seconds_a_step(wait, 1, steps=12)
    print("| wait, s | staleness 0, s | staleness 1, s | speed |\n" + "| --- " * 4 + "|")
    print(f"| {wait:.1f} | {in_turn:.1f} | {overlapped:.1f} | {in_turn / overlapped:.2f}× |")


if __name__ == "__main__":
    main()
