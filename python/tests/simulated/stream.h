// Work on a simulated stream is done as late as it may be: when something waits for it. So a wait
// that Shoal leaves out shows as a wrong result.
#pragma once
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

// False while it is blocked.
using Work = std::function<bool()>;

extern std::recursive_mutex everything;
// The ordinal of the thread's current context, or -1.
int current_device();
void enqueue(void* stream, Work work);
void finish(void* stream);

inline int number_in(const char* variable, int otherwise) {
    return getenv(variable) ? atoi(getenv(variable)) : otherwise;
}
