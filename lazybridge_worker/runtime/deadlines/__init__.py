"""Finishing by a deadline, through the providers' batch APIs.

| Module      | Job                                                                             |
| ----------- | ------------------------------------------------------------------------------- |
| `deadline`  | Reading `by=`, and what a batch stores of it                                    |
| `pacing`    | Pure: the live reserve, each round's share of the time, and when to poll        |
| `splitting` | Pure: how many lines fit in a submission, and what a rejection teaches          |
| `spending`  | Pure: what a line reserves of a budget, and which rows go live to learn that    |
| `rounds`    | How many rounds of calls follow a stage, by the flow's shape                    |
| `door`      | A delivery's side: hand a call over, or answer it from its line                 |
| `bargains`  | Leaving a stage live while its cached calls cost less than batched ones         |
| `handing`   | The store's side of that, in the group commit                                   |
| `waking`    | Restoring the tickets of stages whose lines have come back                      |
| `senders`   | The engines that this process knows, since keys are never stored                |
| `sealing`   | One look at a batch: what to seal, what to cancel, and what goes live           |
| `borrowing` | Waiting for another batch's lines that ask the same, and taking their answers   |
| `moves`     | A submission's moves, each in one transaction                                   |
| `errands`   | The requests to the provider that come between those moves                      |
| `tender`    | Starting those errands, in a worker or in a command that cancels                |
| `keeping`   | Checkpoints for what a cancelled batch's provider had finished                  |

Only `deadline`, `handing`, `borrowing` and `waking` are imported for a batch that has no deadline.
"""
