// One direction of one recurrent layer, forward and backward. loops.py has the same in torch's terms.
//
// The weight is packed once. Each step multiplies by it a block at a time, and runs the cell on a block's sums
// while they are in cache. States pass from step to step in fp32.
//
// The loops over a block capture by value, or else each store would make them load every address again.

namespace ag {

enum Cell : i64 { TANH, RELU, GRU, LSTM };
constexpr int MOST_GATES = 4;

struct Recurrence {
  i64 cell, reverse, projects;
  i64 rows, steps, batch;
  i64 units, width;  // of the cell, and of the state that is fed back; only a projection makes them differ
  i64 features;      // of a whole layer's inputs, or else 0
  i64 shares_steps, least_work;  // the multiply-adds that are worth a worker
  i64 workers, task_sequences;

  i64 gates() const { return cell == LSTM ? 4 : cell == GRU ? 3 : 1; }
  i64 sums() const { return gates() + (cell == GRU); }
  int recurrent_sum(int gate) const { return gate + (cell == GRU && gate == 2); }
  i64 tasks() const { return pieces(batch, task_sequences); }
};

AG_COLD void cut(Recurrence& p) {
  const i64 multiply_adds = (p.shares_steps ? most(p.batch, ROWS) : p.rows) * p.gates() * p.units * p.width;
  p.workers = most(least(p.workers, multiply_adds / p.least_work), 1);
  p.task_sequences = share_of(p.batch, p.shares_steps ? 1 : p.workers, ROWS);
}

// Walks through time, in either direction. Before its first step and after its last, it has no sequences.
struct Step {
  const Recurrence& p;
  const i64* const batch_sizes;
  const bool descends;
  const i64 steps = without_empty_steps();
  i64 number = -1, first_row = descends ? p.rows : 0, sequences = 0;

  bool advance() {
    const i64 before = sequences, time = descends ? steps - 2 - number : number + 1;
    sequences = ++number == steps ? 0 : batch_sizes ? batch_sizes[time] : p.batch;
    first_row += descends ? -sequences : before;
    return sequences;
  }
  int parity() const { return number & 1; }

  i64 without_empty_steps() const {  // batch sizes never rise, so these come last
    i64 count = p.steps;
    while (batch_sizes && !batch_sizes[count - 1]) --count;
    return count;
  }
};

// A row of words for each sequence: numbers in fp32, or else the left operand of a GEMM.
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
  Strip across(i64 row, i64 column) const { return {words + row * pitch + column, 1, pitch}; }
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

// Some sequences and one panel of columns, with room for each of the cell's sums.
struct Block {
  i64 first, last, column, columns;
  f32* sums;

  void multiply(const Lines& left, const Panels& right, int gate, bool accumulate, i64 sequences) const {
    for (i64 row = first; row < least(last, sequences); row += ROWS)
      ag::multiply(left.strip(row), right, {0, right.depth}, {column, least(column + PANEL, right.columns)},
                   Sums{place(row, 0, gate), SUMS_PITCH}.accumulating(accumulate));
  }
  AG_ALWAYS f32* place(i64 sequence, i64 at, int gate) const {
    return sums + (sequence - first) * SUMS_PITCH + gate * PANEL + at - column;
  }
  AG_ALWAYS f32x sum(i64 sequence, i64 at, int gate = 0) const { return load_floats(place(sequence, at, gate)); }

  // Calls `body(sequence, column, count)` for each of its vectors, in the first `sequences`.
  template <class Body>
  AG_ALWAYS void each(i64 sequences, Body body) const {
    for (i64 sequence = first, end = least(last, sequences), start = column; sequence < end; ++sequence)
      for_vectors(columns, [&](i64 at, int count) AG_ALWAYS { body(sequence, start + at, count); });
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
    in_ranges(used, used > 1, [&](i64 worker, i64 workers_end) {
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

static Panels packed(const Stored* data, i64 lines, i64 run, bool transposed, u32* to, Stored* spare) {
  const Matrix matrix = Matrix::plain(lines, run, run);
  return transposed ? pack_transposed(Reader(matrix, data, 0, 0, run), lines, to)
                    : pack_across(Reader(matrix, data, 0, 0, run), lines, to, spare);
}

// What both passes need. Backward multiplies by the weights as they lie, and forward by their transposes.
struct Pass {
  const Recurrence& p;
  const Lines hidden, memory;  // the states, or their gradients
  Panels weights[MOST_GATES + 1];  // of each gate, and then the projection
  Panels input_weights[MOST_GATES];
  Stored* spares[MOST_GATES + 1];
  f32* const sums;

  Pass(const Recurrence& p, Scratch& scratch)
      : p(p),
        hidden(p, p.width, scratch),
        memory(p, p.cell == LSTM ? p.units : 0, scratch),
        sums(scratch.take<f32>(p.workers * Crew::SUMS)) {
    const auto room_for = [&](i64 columns) {
      return scratch.take<u32>(most(Panels::size(words(columns), p.units), Panels::size(words(p.units), columns)));
    };
    for (i64 part = 0; part < p.gates() + p.projects; ++part) {
      weights[part].words = room_for(p.width);
      if (p.features) input_weights[part].words = room_for(p.features);
      spares[part] = scratch.take<Stored>(2 * (most(most(p.units, p.width), p.features) + 2 * W));
    }
  }

  void pack(const Stored* weight, const Stored* projection, const Stored* input_weight, bool transposed) {
    share_out(p.gates() + p.projects, p.shares_steps ? p.workers : 1, [&](i64 part, i64) {
      const auto fill = [&](Panels& panels, const Stored* data, i64 lines, i64 run) {
        panels = packed(data, lines, run, transposed, panels.words, spares[part]);
      };
      if (part == p.gates()) return fill(weights[part], projection, p.width, p.units);
      fill(weights[part], weight + part * p.units * p.width, p.units, p.width);
      if (input_weight) fill(input_weights[part], input_weight + part * p.units * p.features, p.units, p.features);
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
    share_out(p.tasks(), p.workers, [&](i64 task, i64 worker) {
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
  const Lines unprojected, unmultiplied;
  Given inputs, bias;
  Result outputs, previous, kept;

  Forward(const Recurrence& p, Scratch& scratch)
      : Pass(p, scratch),
        fed_back{{p, p.width, scratch}, {p, p.width, scratch}},
        unprojected(p, p.projects ? p.units : 0, scratch),
        unmultiplied(p, p.features, scratch) {}

  void sweep(const Crew& crew, Step step) const {
    while (step.advance()) {
      Block{crew.first, crew.last, 0, p.features}.each(step.sequences, [&](i64 s, i64 at, int count) AG_ALWAYS {
        unmultiplied.set_operand(s, at, count, inputs.get(step.first_row + s, at, count));
      });
      crew.each_block(step, step.sequences, p.units, [&](const Block& block) {
        for (int gate = 0; gate < p.gates(); ++gate) {
          const int sum = p.recurrent_sum(gate);
          block.multiply(fed_back[step.parity()], weights[gate], sum, false, step.sequences);
          if (p.features) block.multiply(unmultiplied, input_weights[gate], gate, sum == gate, step.sequences);
        }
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

  // Turns a gate's sums into its values. Short loops let the processor overlap their long chains.
  template <class Function>
  AG_ALWAYS void activate(const Step& step, const Block& block, int gate, Function function) const {
    block.each(step.sequences, [=, *this](i64 s, i64 at, int count) AG_ALWAYS {
      const f32x sum = block.sum(s, at, gate) + bias.get(0, at, count, gate);
      const f32x value = function(p.features ? sum : sum + inputs.get(step.first_row + s, at, count, gate));
      store_floats(block.place(s, at, gate), value);
      kept.set(step.first_row + s, at, count, value, gate);
    });
  }

  void plain(const Step& step, const Block& block) const {
    activate(step, block, 0, [&](f32x x) AG_ALWAYS { return p.cell == TANH ? tanh(x) : maximum(x, f32x{}); });
    block.each(step.sequences,
               [=, *this](i64 s, i64 at, int count) AG_ALWAYS { emit(step, s, at, count, block.sum(s, at)); });
  }

  void gru(const Step& step, const Block& block) const {
    for (int gate = 0; gate < 2; ++gate) activate(step, block, gate, [](f32x x) AG_ALWAYS { return sigmoid(x); });
    block.each(step.sequences, [=, *this](i64 s, i64 at, int count) AG_ALWAYS {
      const i64 row = step.first_row + s;
      const f32x given = p.features ? block.sum(s, at, 2) : inputs.get(row, at, count, 2);
      const f32x back_n = block.sum(s, at, 3) + bias.get(0, at, count, 3);
      const f32x n = tanh(given + bias.get(0, at, count, 2) + block.sum(s, at, 0) * back_n);
      kept.set(row, at, count, n, 2);
      kept.set(row, at, count, back_n, 3);
      emit(step, s, at, count, n + block.sum(s, at, 1) * (hidden.get(s, at) - n));
    });
  }

  void lstm(const Step& step, const Block& block) const {
    for (int gate = 0; gate < 4; ++gate)
      activate(step, block, gate, [=](f32x x) AG_ALWAYS { return gate == 2 ? tanh(x) : sigmoid(x); });
    block.each(step.sequences, [=, *this](i64 s, i64 at, int count) AG_ALWAYS {
      const auto gate = [&](int number) AG_ALWAYS { return block.sum(s, at, number); };
      const f32x i = gate(0), f = gate(1), g = gate(2), o = gate(3), before = memory.get(s, at);
      const f32x now = f * before + i * g, after = o * tanh(now);
      kept.set(step.first_row + s, at, count, before, 4);
      memory.set(s, at, now);
      p.projects ? unprojected.set_operand(s, at, count, after) : emit(step, s, at, count, after);
    });
  }
};

// A weight's gradient so far, and room to pack one step's factor of it.
struct Total {
  i64 columns, pitch, gate_size;
  f32* sums;
  u32* panels;

  Total(const Recurrence& p, i64 columns, Scratch& scratch)
      : columns(columns),
        pitch(round_up(columns, W)),
        gate_size(round_up(p.units, ROWS) * pitch),
        sums(scratch.take<f32>(p.gates() * gate_size)),
        panels(scratch.take<u32>(Panels::size(p.task_sequences, columns))) {}

  f32* at(int gate, i64 unit) const { return sums + gate * gate_size + unit * pitch; }
};

// What one task's sequences add to the gradients of a whole layer's parameters. Such a layer is in fp32.
struct Share {
  const Total weight, input_weight;
  f32* const bias;
  Stored* const spare;
  const i64 bytes;

  Share(const Recurrence& p, Scratch scratch)
      : weight(p, p.width, scratch),
        input_weight(p, p.features, scratch),
        bias(scratch.take<f32>(p.sums() * round_up(p.units, W))),
        spare(scratch.take<Stored>(most(p.width, p.features) + 2 * W)),
        bytes(scratch.used) {}
};

struct Backward : Pass {
  Lines fed_back[2][MOST_GATES];  // the sums' gradients; one step's are read while the next one's are written
  const Lines projected;
  Given kept, previous, grad, inputs;
  Result for_sums, for_projected, unprojected, for_inputs;
  char* shares;
  const i64 share_bytes = p.features ? Share(p, {nullptr}).bytes : 0;

  Backward(const Recurrence& p, Scratch& scratch) : Pass(p, scratch), projected(p, p.projects ? p.width : 0, scratch) {
    for (auto& lines : fed_back)
      for (int sum = 0; sum < p.sums(); ++sum) lines[sum] = Lines(p, p.units, scratch);
    shares = scratch.take<char>(p.tasks() * share_bytes);
    if (shares) __builtin_memset(shares, 0, p.tasks() * share_bytes);
  }

  Share share_of(i64 task) const { return Share(p, {shares + task * share_bytes}); }

  // A step's GEMM waits for the next step, whose cell needs only one block of it. So threads meet once a
  // step, and there is one more at the end.
  void sweep(const Crew& crew, Step step) const {
    do {
      const i64 waiting = step.sequences;
      step.advance();
      crew.each_block(step, most(waiting, step.sequences), p.width, [&](const Block& block) {
        for (int gate = 0; gate < p.gates(); ++gate)
          block.multiply(fed_back[!step.parity()][p.recurrent_sum(gate)], weights[gate], 0, gate > 0, waiting);
        block.each(waiting, [=, *this](i64 s, i64 at, int) AG_ALWAYS {
          hidden.set(s, at, p.cell == GRU ? hidden.get(s, at) + block.sum(s, at) : block.sum(s, at));
        });
        if (p.projects) return collect(step, block);
        p.cell == LSTM ? lstm(step, block) : p.cell == GRU ? gru(step, block) : plain(step, block);
      });
      if (p.features && crew.first < step.sequences) use_up(crew, step);
      if (!p.projects) continue;
      crew.each_block(step, step.sequences, p.units, [&](const Block& block) {
        block.multiply(projected, weights[p.gates()], 0, false, step.sequences);
        lstm(step, block);
      });
    } while (step.sequences);
  }

  // A whole layer takes all it needs from a step's gradients while they are in cache.
  void use_up(const Crew& crew, const Step& step) const {
    const Lines* lines = fed_back[step.parity()];
    const Share share = share_of(crew.first / p.task_sequences);
    const i64 last = least(crew.last, step.sequences), count = last - crew.first;
    const auto add = [&](const Total& total, const Given& factor, bool is_recurrent) {
      const Stored* rows = factor.at(step.first_row + crew.first, 0, 0);
      const Panels right = packed(rows, count, total.columns, false, total.panels, share.spare);
      for (int gate = 0; gate < p.gates(); ++gate)
        for (i64 unit = 0; unit < p.units; unit += ROWS)
          multiply(lines[is_recurrent ? p.recurrent_sum(gate) : gate].across(crew.first, unit), right, {0, count},
                   {0, total.columns}, Sums{total.at(gate, unit), total.pitch}.accumulating());
    };
    add(share.weight, previous, true);
    add(share.input_weight, inputs, false);
    f32* bias = share.bias;
    for (int sum = 0; sum < p.sums(); ++sum)
      for (i64 at = 0; at < p.units; at += W, bias += W) {
        f32x total{};
        for (i64 s = crew.first; s < last; ++s) total += lines[sum].get(s, at);
        store_floats(bias, load_floats(bias) + total);
      }
    if (!for_inputs.data) return;
    crew.each_block(step, last, p.features, [&](const Block& block) {
      for (int gate = 0; gate < p.gates(); ++gate) block.multiply(lines[gate], input_weights[gate], 0, gate > 0, last);
      block.each(last, [&](i64 s, i64 at, int count) AG_ALWAYS {
        for_inputs.set(step.first_row + s, at, count, block.sum(s, at));
      });
    });
  }

  void add_up_shares(Stored* for_input_weight, Stored* for_weight, Stored* for_bias) const {
    const Share first = share_of(0);
    const auto add_up = [&](const f32* line, i64 columns, Stored* to) {
      for_vectors(columns, [&](i64 at, int count) AG_ALWAYS {
        f32x total{};
        for (i64 task = 0; task < p.tasks(); ++task) total += load_floats(line + task * share_bytes / sizeof(f32) + at);
        store<Element>(to + at, 1, count, total);
      });
    };
    for (i64 row = 0; row < p.gates() * p.units; ++row) {
      add_up(first.input_weight.at(row / p.units, row % p.units), p.features, for_input_weight + row * p.features);
      add_up(first.weight.at(row / p.units, row % p.units), p.width, for_weight + row * p.width);
    }
    for (int sum = 0; sum < p.sums(); ++sum)
      add_up(first.bias + sum * round_up(p.units, W), p.units, for_bias + sum * p.units);
  }

  AG_ALWAYS f32x for_output(const Step& step, i64 s, i64 at, int count) const {
    return grad.data ? hidden.get(s, at) + grad.get(step.first_row + s, at, count) : hidden.get(s, at);
  }

  void collect(const Step& step, const Block& block) const {
    block.each(step.sequences, [=, *this](i64 s, i64 at, int count) AG_ALWAYS {
      const f32x for_after = for_output(step, s, at, count);
      for_projected.set(step.first_row + s, at, count, for_after);
      projected.set_operand(s, at, count, for_after);
    });
  }

  AG_ALWAYS void emit(const Step& step, i64 s, i64 at, int count, int sum, f32x gradient) const {
    if (for_sums.data) for_sums.set(step.first_row + s, at, count, gradient, sum);
    fed_back[step.parity()][sum].set_operand(s, at, count, gradient);
  }

  void plain(const Step& step, const Block& block) const {
    block.each(step.sequences, [=, *this](i64 s, i64 at, int count) AG_ALWAYS {
      const f32x after = kept.get(step.first_row + s, at, count), for_after = for_output(step, s, at, count);
      emit(step, s, at, count, 0,
           p.cell == TANH ? for_after * (1.0f - after * after) : select(after <= 0.0f, f32x{}, for_after));
    });
  }

  void gru(const Step& step, const Block& block) const {
    block.each(step.sequences, [=, *this](i64 s, i64 at, int count) AG_ALWAYS {
      const i64 row = step.first_row + s;
      const auto gate = [&](int number) AG_ALWAYS { return kept.get(row, at, count, number); };
      const f32x r = gate(0), z = gate(1), n = gate(2), back_n = gate(3);
      const f32x for_after = for_output(step, s, at, count), for_n = for_after * (1.0f - z) * (1.0f - n * n);
      emit(step, s, at, count, 0, for_n * back_n * r * (1.0f - r));
      emit(step, s, at, count, 1, for_after * (previous.get(row, at, count) - n) * z * (1.0f - z));
      emit(step, s, at, count, 2, for_n);
      emit(step, s, at, count, 3, for_n * r);
      hidden.set(s, at, for_after * z);
    });
  }

  void lstm(const Step& step, const Block& block) const {
    block.each(step.sequences, [=, *this](i64 s, i64 at, int count) AG_ALWAYS {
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

extern "C" i64 recurrence_prepare(Recurrence& p) {
  cut(p);
  return bytes_for<Forward>(p);
}

extern "C" void recurrence(const Recurrence& p, char* space, const Stored* inputs, const Stored* hidden,
                           const Stored* memory, const Stored* weight, const Stored* bias,
                           const Stored* input_weight, const Stored* projection, const i64* batch_sizes,
                           Stored* outputs, Stored* previous, Stored* kept, Stored* last_hidden,
                           Stored* last_memory) {
  Scratch scratch{space};
  Forward pass(p, scratch);
  pass.inputs = p.features ? Given{inputs, p.features} : Given{inputs, p.units, p.gates()};
  pass.bias = {bias, p.units};
  pass.outputs = {outputs, p.width}, pass.previous = {previous, p.width};
  pass.kept = {kept, p.units, kept_gates(p.cell)};
  pass.pack(weight, projection, input_weight, true);
  for (const Lines& lines : pass.fed_back)  // in reverse, a short sequence may start at any step
    pass.each_of_state(p.width, [&](i64 s, i64 at, int count) AG_ALWAYS {
      lines.set_operand(s, at, count, Given{hidden, p.width}.get(s, at, count));
    });
  pass.carry({hidden, memory}, {last_hidden, last_memory},
             [&](const Crew& crew) { pass.sweep(crew, Step{p, batch_sizes, bool(p.reverse)}); });
}

extern "C" i64 recurrence_backward_prepare(Recurrence& p) {
  cut(p);
  return bytes_for<Backward>(p);
}

extern "C" void recurrence_backward(const Recurrence& p, char* space, const Stored* kept, const Stored* previous,
                                    const Stored* grad, const Stored* grad_hidden, const Stored* grad_memory,
                                    const Stored* weight, const Stored* inputs, const Stored* input_weight,
                                    const Stored* projection, const i64* batch_sizes, Stored* for_hidden,
                                    Stored* for_memory, Stored* for_sums, Stored* for_projected,
                                    Stored* unprojected, Stored* for_inputs, Stored* for_input_weight,
                                    Stored* for_weight, Stored* for_bias) {
  Scratch scratch{space};
  Backward pass(p, scratch);
  pass.kept = {kept, p.units, kept_gates(p.cell)};
  pass.previous = {previous, p.width}, pass.grad = {grad, p.width};
  pass.inputs = {inputs, p.features}, pass.for_inputs = {for_inputs, p.features};
  pass.for_sums = {for_sums, p.units, p.sums()};
  pass.for_projected = {for_projected, p.width}, pass.unprojected = {unprojected, p.units};
  pass.pack(weight, projection, input_weight, false);
  pass.carry({grad_hidden, grad_memory}, {for_hidden, for_memory},
             [&](const Crew& crew) { pass.sweep(crew, Step{p, batch_sizes, !p.reverse}); });
  if (p.features) pass.add_up_shares(for_input_weight, for_weight, for_bias);
}

AG_EXPORT(recurrence)
AG_EXPORT(recurrence_backward)

// It runs before either pass, which then trust the batch sizes with their addresses.
extern "C" i64 check_batch_sizes_prepare(Recurrence&) { return 0; }

extern "C" Failure check_batch_sizes_entry(void* const* pointers, const Recurrence& p, void*) {
  const i64* sizes = static_cast<const i64*>(*pointers);
  i64 rows = 0;
  for (i64 step = 0; step < p.steps; rows += sizes[step++])
    if (step ? sizes[step] < 0 || sizes[step] > sizes[step - 1] : sizes[0] != p.batch) return {true, step};
  return {rows != p.rows, p.steps - 1};
}

}  // namespace ag
