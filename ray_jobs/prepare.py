"""`python -m ray_jobs.prepare ...` is `shardmill prepare ...` in the form that `ray job submit` takes."""

from ray_jobs.cli import run

if __name__ == "__main__":
    run("prepare")
