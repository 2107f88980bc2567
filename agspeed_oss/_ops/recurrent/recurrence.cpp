// One direction of one recurrent layer, forward and backward. loops.py has the same in torch's terms.
//
// The weight is packed once. Each step multiplies by it a block at a time, and runs the cell on a block's sums
// while they are in cache. States pass from step to step in fp32. No result depends on how threads share out
// the work.

namespace ag {

enum Cell : i64 { TANH, RELU, GRU, LSTM };
constexpr int MOST_GATES = 4;

struct Recurrence {
  i64 cell, reverse, projects;
  i64 rows, steps, batch;
  i64 units, width;  // of the cell, and of the state that is fed back; only a projection makes them differ
  i64 task_sequences, workers, shares_steps;

  i64 gates() const { return cell == LSTM ? 4 : cell == GRU ? 3 : 1; }
};

// Walks through time, in either direction. Before its first step and after its last, it has no sequences.
struct Step {
  const Recurrence& p;
  const i64* const batch_sizes;
  const bool descends;
  i64 number = -1, first_row = descends ? p.rows : 0, sequences = 0;

  bool advance() {
    const i64 before = sequences, time = descends ? p.steps - 2 - number : number + 1;
    sequences = ++number == p.steps ? 0 : batch_sizes ? batch_sizes[time] : p.batch;
    first_row += descends ? -sequences : before;
    return sequences;
  }
  int parity() const { return number & 1; }
};

// A row of words for each sequence: numbers in fp32, or else the left operand of a product.
struct Lines {
  i64 pitch, size;
  u32* words;

  Lines() = default;
  Lines(const Recurrence& p, i64 columns, Scratch& scratch)
      : pitch(round_up(columns, W) + W), size(round_up(p.batch, ROWS) * pitch), words(scratch.take<u32>(size)) {
    if (words) __builtin_memset(words, 0, size * sizeof(u32));  // a tile also reads rows that are not in use
  }

  AG_ALWAYS f32* at(i64 row, i64 column) const { return reinterpret_cast<f32*>(words) + row * pitch + column; }
  AG_ALWAYS f32x get(i64 row, i64 column) const { return load_floats(at(row, column)); }
  AG_ALWAYS void set(i64 row, i64 column, f32x value) const { store_floats(at(row, column), value); }

  AG_ALWAYS void set_operand(i64 row, i64 column, int count, f32x value) const {
    if constexpr (PER_WORD == 1) set(row, column, value);
    else store<Element>(reinterpret_cast<Stored*>(at(row, 0)) + column, 1, count, value);
  }
  Strip strip(i64 row) const { return {words + row * pitch, pitch, 1}; }
};

// A dense matrix among the op's arguments or results. A row may hold several gates, each of `columns`.
template <class T>
struct Table {
  T* data;
  i64 columns, gates = 1;

  AG_ALWAYS T* at(i64 row, i64 column, int gate) const { return data + (row * gates + gate) * columns + column; }
  AG_ALWAYS f32x get(i64 row, i64 column, int count, int gate = 0) const {
    return load<Element>(at(row, column, gate), 1, count);
  }
  AG_ALWAYS void set(i64 row, i64 column, int count, f32x value, int gate = 0) const {
    store<Element>(at(row, column, gate), 1, count, value);
  }
};
using Given = Table<const Stored>;
using Result = Table<Stored>;

constexpr i64 BLOCK_ROWS = 4 * ROWS, SUMS_PITCH = MOST_GATES * PANEL + W;

// Some sequences and one panel of columns, with room for their sums for each gate.
struct Block {
  i64 first, last, column, columns;
  f32* sums;

  void multiply(const Lines& left, const Panels& right, int gate, bool accumulate, i64 sequences) const {
    for (i64 row = first; row < least(last, sequences); row += ROWS)
      multiply_panel(left.strip(row), right, right.depth, column, right.columns,
                     sums + (row - first) * SUMS_PITCH + gate * PANEL - column, SUMS_PITCH, accumulate);
  }
  AG_ALWAYS f32x sum(i64 sequence, i64 at, int gate = 0) const {
    return load_floats(sums + (sequence - first) * SUMS_PITCH + gate * PANEL + at - column);
  }

  // Calls `body(sequence, column, count)` for each of its vectors, in the first `sequences`.
  template <class Body>
  AG_ALWAYS void each(i64 sequences, Body body) const {
    for (i64 sequence = first; sequence < least(last, sequences); ++sequence)
      for_vectors(columns, [&](i64 at, int count) AG_ALWAYS { body(sequence, column + at, count); });
  }
};

// The threads that take some sequences through all steps: one, or all if they share each step.
struct Crew {
  i64 first, last, workers;
  f32* sums;

  static constexpr i64 SUMS = BLOCK_ROWS * SUMS_PITCH;

  // A worker has the same blocks in every step. It takes them to and fro, so that it starts with the part of a
  // large weight that its cache still holds.
  template <class Body>
  void each_block(const Step& step, i64 sequences, i64 columns, Body body) const {
    const i64 end = least(last, sequences), chunks = pieces(most(end - first, 0), BLOCK_ROWS);
    const i64 blocks = chunks * pieces(columns, PANEL), used = least(workers, blocks);
    Grid{1, used, used, 1, 1}.run(used > 1, [&](i64 worker, i64 workers_end) {
      for (; worker < workers_end; ++worker) {
        const i64 from = blocks * worker / used, to = blocks * (worker + 1) / used;
        for (i64 done = 0; done < to - from; ++done) {
          const i64 block = step.parity() ? to - 1 - done : from + done;
          const i64 row = first + block % chunks * BLOCK_ROWS, column = block / chunks * PANEL;
          body(Block{row, least(row + BLOCK_ROWS, end), column, least(PANEL, columns - column),
                     sums + worker * SUMS});
        }
      }
    });
  }
};

// What both passes need. Backward multiplies by the weights as they lie, and forward by their transposes.
struct Pass {
  const Recurrence& p;
  const Lines hidden, memory;  // the states, or their gradients
  Panels weights[MOST_GATES + 1];  // of each gate, and then the projection
  Stored* spares[MOST_GATES + 1];
  f32* const sums;

  Pass(const Recurrence& p, Scratch& scratch)
      : p(p),
        hidden(p, p.width, scratch),
        memory(p, p.cell == LSTM ? p.units : 0, scratch),
        sums(scratch.take<f32>(p.workers * Crew::SUMS)) {
    const i64 size = most(Panels::size(words(p.width), p.units), Panels::size(words(p.units), p.width));
    for (i64 part = 0; part < p.gates() + p.projects; ++part) {
      weights[part].words = scratch.take<u32>(size);
      spares[part] = scratch.take<Stored>(2 * (most(p.units, p.width) + 2 * W));
    }
  }

  void pack(const Stored* weight, const Stored* projection, bool transposed) {
    share_out(p.gates() + p.projects, p.shares_steps ? p.workers : 1, [&](i64 part, i64) {
      const bool is_gate = part < p.gates();
      const i64 lines = is_gate ? p.units : p.width, run = is_gate ? p.width : p.units;
      const Matrix matrix = Matrix::plain(lines, run, run);
      const Stored* data = is_gate ? weight + part * lines * run : projection;
      u32* to = weights[part].words;
      weights[part] = transposed ? pack_transposed(Reader(matrix, data, 0, 0, run), lines, to)
                                 : pack_across(Reader(matrix, data, 0, 0, run), lines, PANEL, to, spares[part]);
    });
  }

  // Calls `body(sequence, column, count)` for each vector of a state.
  template <class Body>
  void each_of_state(i64 columns, Body body) const {
    Block{0, p.batch, 0, columns}.each(p.batch, body);
  }

  // Runs `sweep(crew)` for all sequences, from the given states, and stores the states that it ends with.
  template <class Sweep>
  void carry(const Stored* const (&from)[2], Stored* const (&to)[2], Sweep sweep) const {
    const Lines* states[] = {&hidden, &memory};
    const i64 widths[] = {p.width, p.units}, used = 1 + (p.cell == LSTM);
    for (int n = 0; n < used; ++n)
      each_of_state(widths[n], [&](i64 s, i64 at, int count) AG_ALWAYS {
        states[n]->set(s, at, Given{from[n], widths[n]}.get(s, at, count));
      });
    share_out(pieces(p.batch, p.task_sequences), p.workers, [&](i64 task, i64 worker) {
      const i64 first = task * p.task_sequences;
      sweep(Crew{first, first + p.task_sequences, p.shares_steps ? p.workers : 1, sums + worker * Crew::SUMS});
    });
    for (int n = 0; n < used; ++n)
      each_of_state(widths[n], [&](i64 s, i64 at, int count) AG_ALWAYS {
        Result{to[n], widths[n]}.set(s, at, count, states[n]->get(s, at));
      });
  }
};

AG_INLINE f32x sigmoid(f32x x) { return 1.0f / (1.0f + exp(-x)); }
constexpr i64 kept_gates(i64 cell) { return cell == LSTM ? 5 : cell == GRU ? 4 : 1; }

struct Forward : Pass {
  const Lines fed_back[2];  // one is read while the other is written
  const Lines unprojected;
  Given inputs, bias;
  Result outputs, previous, kept;

  Forward(const Recurrence& p, Scratch& scratch)
      : Pass(p, scratch),
        fed_back{{p, p.width, scratch}, {p, p.width, scratch}},
        unprojected(p, p.projects ? p.units : 0, scratch) {}

  void sweep(const Crew& crew, Step step) const {
    while (step.advance()) {
      crew.each_block(step, step.sequences, p.units, [&](const Block& block) {
        for (int gate = 0; gate < p.gates(); ++gate)
          block.multiply(fed_back[step.parity()], weights[gate], gate, false, step.sequences);
        p.cell == LSTM ? lstm(step, block) : p.cell == GRU ? gru(step, block) : plain(step, block);
      });
      if (!p.projects) continue;
      crew.each_block(step, step.sequences, p.width, [&](const Block& block) {
        block.multiply(unprojected, weights[p.gates()], 0, false, step.sequences);
        block.each(step.sequences,
                   [&](i64 s, i64 at, int count) AG_ALWAYS { emit(step, s, at, count, block.sum(s, at)); });
      });
    }
  }

  AG_ALWAYS void emit(const Step& step, i64 s, i64 at, int count, f32x after) const {
    previous.set(step.first_row + s, at, count, hidden.get(s, at));
    outputs.set(step.first_row + s, at, count, after);
    hidden.set(s, at, after);
    fed_back[!step.parity()].set_operand(s, at, count, after);
  }

  void plain(const Step& step, const Block& block) const {
    block.each(step.sequences, [&](i64 s, i64 at, int count) AG_ALWAYS {
      const f32x sum = inputs.get(step.first_row + s, at, count) + block.sum(s, at);
      const f32x after = p.cell == TANH ? tanh(sum) : maximum(sum, f32x{});
      kept.set(step.first_row + s, at, count, after);
      emit(step, s, at, count, after);
    });
  }

  void gru(const Step& step, const Block& block) const {
    block.each(step.sequences, [&](i64 s, i64 at, int count) AG_ALWAYS {
      const i64 row = step.first_row + s;
      const f32x r = sigmoid(inputs.get(row, at, count, 0) + block.sum(s, at, 0));
      const f32x z = sigmoid(inputs.get(row, at, count, 1) + block.sum(s, at, 1));
      const f32x back_n = bias.data ? block.sum(s, at, 2) + bias.get(0, at, count) : block.sum(s, at, 2);
      const f32x n = tanh(inputs.get(row, at, count, 2) + r * back_n);
      keep(row, at, count, r, z, n, back_n);
      emit(step, s, at, count, n + z * (hidden.get(s, at) - n));
    });
  }

  void lstm(const Step& step, const Block& block) const {
    block.each(step.sequences, [&](i64 s, i64 at, int count) AG_ALWAYS {
      const i64 row = step.first_row + s;
      const auto sum = [&](int gate) AG_ALWAYS { return inputs.get(row, at, count, gate) + block.sum(s, at, gate); };
      const f32x i = sigmoid(sum(0)), f = sigmoid(sum(1)), g = tanh(sum(2)), o = sigmoid(sum(3));
      const f32x before = memory.get(s, at), now = f * before + i * g, after = o * tanh(now);
      keep(row, at, count, i, f, g, o, before);
      memory.set(s, at, now);
      p.projects ? unprojected.set_operand(s, at, count, after) : emit(step, s, at, count, after);
    });
  }

  template <class... Values>
  AG_ALWAYS void keep(i64 row, i64 at, int count, Values... values) const {
    int gate = 0;
    (kept.set(row, at, count, values, gate++), ...);
  }
};

struct Backward : Pass {
  Lines fed_back[2][MOST_GATES];  // the gates' gradients; one step's are read while the next one's are written
  const Lines projected;
  Given kept, previous, grad;
  Result for_gates, for_projected, unprojected;

  Backward(const Recurrence& p, Scratch& scratch) : Pass(p, scratch), projected(p, p.projects ? p.width : 0, scratch) {
    for (auto& gates : fed_back)
      for (int gate = 0; gate < p.gates(); ++gate) gates[gate] = Lines(p, p.units, scratch);
  }

  // A step's product waits for the next step, whose cell needs only one block of it. So threads meet once a
  // step, and there is one more at the end.
  void sweep(const Crew& crew, Step step) const {
    do {
      const i64 waiting = step.sequences;
      step.advance();
      crew.each_block(step, most(waiting, step.sequences), p.width, [&](const Block& block) {
        for (int gate = 0; gate < p.gates(); ++gate)
          block.multiply(fed_back[!step.parity()][gate], weights[gate], 0, gate > 0, waiting);
        block.each(waiting, [&](i64 s, i64 at, int) AG_ALWAYS {
          hidden.set(s, at, p.cell == GRU ? hidden.get(s, at) + block.sum(s, at) : block.sum(s, at));
        });
        if (p.projects) return collect(step, block);
        p.cell == LSTM ? lstm(step, block) : p.cell == GRU ? gru(step, block) : plain(step, block);
      });
      if (!p.projects) continue;
      crew.each_block(step, step.sequences, p.units, [&](const Block& block) {
        block.multiply(projected, weights[p.gates()], 0, false, step.sequences);
        lstm(step, block);
      });
    } while (step.sequences);
  }

  AG_ALWAYS f32x for_output(const Step& step, i64 s, i64 at, int count) const {
    return grad.data ? hidden.get(s, at) + grad.get(step.first_row + s, at, count) : hidden.get(s, at);
  }

  void collect(const Step& step, const Block& block) const {
    block.each(step.sequences, [&](i64 s, i64 at, int count) AG_ALWAYS {
      const f32x for_after = for_output(step, s, at, count);
      for_projected.set(step.first_row + s, at, count, for_after);
      projected.set_operand(s, at, count, for_after);
    });
  }

  AG_ALWAYS void emit(const Step& step, i64 s, i64 at, int count, int gate, f32x gradient) const {
    for_gates.set(step.first_row + s, at, count, gradient, gate);
    fed_back[step.parity()][gate].set_operand(s, at, count, gradient);
  }

  void plain(const Step& step, const Block& block) const {
    block.each(step.sequences, [&](i64 s, i64 at, int count) AG_ALWAYS {
      const f32x after = kept.get(step.first_row + s, at, count), for_after = for_output(step, s, at, count);
      emit(step, s, at, count, 0,
           p.cell == TANH ? for_after * (1.0f - after * after) : select(after <= 0.0f, f32x{}, for_after));
    });
  }

  void gru(const Step& step, const Block& block) const {
    block.each(step.sequences, [&](i64 s, i64 at, int count) AG_ALWAYS {
      const i64 row = step.first_row + s;
      const auto gate = [&](int number) AG_ALWAYS { return kept.get(row, at, count, number); };
      const f32x r = gate(0), z = gate(1), n = gate(2), back_n = gate(3);
      const f32x for_after = for_output(step, s, at, count), for_n = for_after * (1.0f - z) * (1.0f - n * n);
      emit(step, s, at, count, 0, for_n * back_n * r * (1.0f - r));
      emit(step, s, at, count, 1, for_after * (previous.get(row, at, count) - n) * z * (1.0f - z));
      for_gates.set(row, at, count, for_n, 2);
      for_gates.set(row, at, count, for_n * r, 3);
      fed_back[step.parity()][2].set_operand(s, at, count, for_n * r);
      hidden.set(s, at, for_after * z);
    });
  }

  void lstm(const Step& step, const Block& block) const {
    block.each(step.sequences, [&](i64 s, i64 at, int count) AG_ALWAYS {
      const i64 row = step.first_row + s;
      const auto gate = [&](int number) AG_ALWAYS { return kept.get(row, at, count, number); };
      const f32x i = gate(0), f = gate(1), g = gate(2), o = gate(3), before = gate(4);
      const f32x squashed = tanh(f * before + i * g);
      const f32x for_after = p.projects ? block.sum(s, at) : for_output(step, s, at, count);
      const f32x for_memory = memory.get(s, at) + for_after * o * (1.0f - squashed * squashed);
      emit(step, s, at, count, 0, for_memory * g * i * (1.0f - i));
      emit(step, s, at, count, 1, for_memory * before * f * (1.0f - f));
      emit(step, s, at, count, 2, for_memory * i * (1.0f - g * g));
      emit(step, s, at, count, 3, for_after * squashed * o * (1.0f - o));
      memory.set(s, at, for_memory * f);
      if (p.projects) unprojected.set(row, at, count, o * squashed);
    });
  }
};

template <class Kind>
static i64 bytes_for(const Recurrence& p) {
  Scratch counter{nullptr};
  Kind(p, counter);
  return counter.used;
}

extern "C" i64 recurrence_scratch(const Recurrence& p) { return bytes_for<Forward>(p); }

extern "C" void recurrence(const Recurrence& p, char* space, const Stored* inputs, const Stored* hidden,
                           const Stored* memory, const Stored* weight, const Stored* bias,
                           const Stored* projection, const i64* batch_sizes, Stored* outputs, Stored* previous,
                           Stored* kept, Stored* last_hidden, Stored* last_memory) {
  Scratch scratch{space};
  Forward pass(p, scratch);
  pass.inputs = {inputs, p.units, p.gates()}, pass.bias = {bias, p.units};
  pass.outputs = {outputs, p.width}, pass.previous = {previous, p.width};
  pass.kept = {kept, p.units, kept_gates(p.cell)};
  pass.pack(weight, projection, true);
  for (const Lines& lines : pass.fed_back)  // in reverse, a short sequence may start at any step
    pass.each_of_state(p.width, [&](i64 s, i64 at, int count) AG_ALWAYS {
      lines.set_operand(s, at, count, Given{hidden, p.width}.get(s, at, count));
    });
  pass.carry({hidden, memory}, {last_hidden, last_memory},
             [&](const Crew& crew) { pass.sweep(crew, Step{p, batch_sizes, bool(p.reverse)}); });
}

extern "C" i64 recurrence_backward_scratch(const Recurrence& p) { return bytes_for<Backward>(p); }

extern "C" void recurrence_backward(const Recurrence& p, char* space, const Stored* kept, const Stored* previous,
                                    const Stored* grad, const Stored* grad_hidden, const Stored* grad_memory,
                                    const Stored* weight, const Stored* projection, const i64* batch_sizes,
                                    Stored* for_gates, Stored* for_hidden, Stored* for_memory,
                                    Stored* for_projected, Stored* unprojected) {
  Scratch scratch{space};
  Backward pass(p, scratch);
  pass.kept = {kept, p.units, kept_gates(p.cell)};
  pass.previous = {previous, p.width}, pass.grad = {grad, p.width};
  pass.for_gates = {for_gates, p.units, p.gates() + (p.cell == GRU)};
  pass.for_projected = {for_projected, p.width}, pass.unprojected = {unprojected, p.units};
  pass.pack(weight, projection, false);
  pass.carry({grad_hidden, grad_memory}, {for_hidden, for_memory},
             [&](const Crew& crew) { pass.sweep(crew, Step{p, batch_sizes, !p.reverse}); });
}

AG_EXPORT(recurrence)
AG_EXPORT(recurrence_backward)

// It runs before either pass, which then trust the batch sizes with their addresses.
extern "C" i64 check_batch_sizes_scratch(const Recurrence&) { return 0; }

extern "C" Failure check_batch_sizes_entry(void* const* pointers, const Recurrence& p, void*) {
  const i64* sizes = static_cast<const i64*>(*pointers);
  i64 rows = 0;
  for (i64 step = 0; step < p.steps; rows += sizes[step++])
    if (step ? sizes[step] < 1 || sizes[step] > sizes[step - 1] : sizes[0] != p.batch) return {true, step};
  return {rows != p.rows, p.steps - 1};
}

}  // namespace ag
