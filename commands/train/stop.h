// Signals that ask a run to save and stop. They only raise a flag, which the run looks at between steps.
#pragma once

namespace titanite {

// SIGUSR1, which mpirun and srun pass on. It would otherwise kill, so this comes before all else.
void catch_stop_signal();

// Once: the next Ctrl-C ends the process as usual.
void catch_ctrl_c();

bool stop_was_signalled();
double seconds_since_start();

}  // namespace titanite
