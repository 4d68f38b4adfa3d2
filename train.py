"""accelerate launch train.py CONFIG [key=value ...]"""

from mae.cli import train

if __name__ == "__main__":
    train()
