// Signals that ask a run to save and stop. They only raise a flag, which the run looks at between steps.
#pragma once

#include <optional>

namespace titanite {

// SIGUSR1, which mpirun and srun pass on. It would otherwise kill, so this comes before all else.
void catch_stop_signal();

// The others that end a job, from when there are steps to lose. A second Ctrl-C ends the process as usual.
void catch_ending_signals();

int stop_signal();  // the latest, or 0

// A run that was asked to stop has succeeded. One that was told to end has the status that a shell gives a killed
// program, so that no script goes on to use its model, or requeues a job that was cancelled.
int exit_status_after(int signal);

// On this rank: by a signal, or since the process is so many seconds old.
bool is_asked_to_stop(std::optional<double> time_limit);

double seconds_since_start();

}  // namespace titanite
