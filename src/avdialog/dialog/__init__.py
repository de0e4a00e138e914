"""What passes between a benchmark or a chat and a model: dialogs, questions, their messages, and answers."""
