"""The truth about every batch, in SQLite or PostgreSQL. All SQL is here.

| Table      | Holds                                            | Written by                          |
| ---------- | ------------------------------------------------ | ----------------------------------- |
| batch      | a batch or a submitted task, its limits and bill | clients; workers under its row lock |
| run        | a row, its state and its result                  | clients load it, workers finish it  |
| ticket     | a stage that is due, and who has claimed it      | whoever plans, claims or sweeps     |
| wait       | a call that waits, outside the window            | workers; a decision ends it         |
| wait_count | how many rows wait at each stage                 | whoever changes the waits           |
| handover   | a stage that waits for a provider's batch API    | workers; an edit lifts it           |
| line       | a model call for a batch API, and its result     | workers                             |
| submission | lines that were sent together                    | workers; `cancel` too               |
| route      | a model's batch API, and its limits              | workers                             |
| checkpoint | what a call made, and what it cost               | workers; never changed but voided   |
| dependency | what checkpoints depended on, to find stale ones | workers; a start prunes it          |
| tally      | totals by stage, so that `status` scans nothing  | workers, with each checkpoint       |
| file       | an attached image or PDF, once for all batches   | clients, with the rows              |
| file_use   | which batches hold which files                   | clients; the last to go frees one   |
| worker     | a heartbeat, and the flows served                | each worker                         |
| entry      | users' values, conversations, shared rate limits | `Store`, `Memory` and workers       |

Whoever changes a batch's runs, tickets, waits, checkpoints or tallies first locks that batch's row. `states.py` has
the legal moves.
"""
