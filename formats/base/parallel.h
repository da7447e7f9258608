// Spreads independent pieces of work over the cores.
#pragma once

#include <cstddef>
#include <functional>

namespace rankscope {

// Calls `work(i)` for each i below `count`, and returns when all are done. Of several exceptions,
// that of the lowest i is thrown, as a plain loop would.
void parallel_for(size_t count, const std::function<void(size_t)>& work);

// The same on more threads than there are cores, for work that mostly waits for a disk.
void parallel_for_reads(size_t count, const std::function<void(size_t)>& work);

// Calls `work()` and waits for it. Its loops get the threads that no other loop wants.
void in_background(const std::function<void()>& work);

}  // namespace rankscope
