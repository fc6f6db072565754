from ray_rlhf.cli import app

app(prog_name="ray-rlhf")
