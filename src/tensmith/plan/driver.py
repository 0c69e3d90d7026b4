"""Generates the driver: one native function that runs every kernel of a plan.

The calls are rows of a table rather than code, so a long model costs LLVM no more per step
than a short one.
"""

from collections.abc import Mapping

from tensmith.core.abi import DRIVER_NAME, STATUS_LIMIT
from tensmith.runtime.plan import Plan


def print_driver(plan: Plan, symbols: Mapping[str, str]) -> str:
    """`symbols` maps the plan's function names to symbols."""
    calls: list[str] = []
    arguments: list[str] = []
    widest = 1
    for number, step in enumerate(plan.steps):
        if step.function is None:
            continue
        places = [plan.buffer_of(tensor) for tensor in (*step.inputs, *step.outputs)]
        row = (
            f"ptr @{symbols[step.function]}, i64 {len(arguments)}, i64 {len(places)}, i32 {number}"
        )
        calls.append(f"%Call {{ {row} }}")
        arguments += [f"%Argument {{ i64 {buffer}, i64 {offset} }}" for buffer, offset in places]
        widest = max(widest, len(places))
    declarations = "\n".join(
        f"declare i32 @{symbol}(ptr, ptr, ptr)" for symbol in sorted({*symbols.values()})
    )
    separator = ",\n  "
    return f"""\
%Call = type {{ ptr, i64, i64, i32 }}  ; kernel, first argument, number of arguments, step
%Argument = type {{ i64, i64 }}  ; buffer, offset

@calls = internal constant [{len(calls)} x %Call] [
  {separator.join(calls)}
]
@arguments = internal constant [{len(arguments)} x %Argument] [
  {separator.join(arguments)}
]

define i32 @{DRIVER_NAME}(ptr %buffers, ptr %sizes, ptr %context) #0 {{
entry:
  %pointers = alloca [{widest} x ptr]
  br label %prepare
prepare:
  %call = phi i64 [0, %entry], [%next_call, %succeeded]
  %row.at = getelementptr %Call, ptr @calls, i64 %call
  %row = load %Call, ptr %row.at
  %kernel = extractvalue %Call %row, 0
  %first = extractvalue %Call %row, 1
  %count = extractvalue %Call %row, 2
  br label %locate
locate:
  %slot = phi i64 [0, %prepare], [%next_slot, %locate]
  %index = add i64 %first, %slot
  %argument.at = getelementptr %Argument, ptr @arguments, i64 %index
  %argument = load %Argument, ptr %argument.at
  %buffer = extractvalue %Argument %argument, 0
  %offset = extractvalue %Argument %argument, 1
  %base.at = getelementptr ptr, ptr %buffers, i64 %buffer
  %base = load ptr, ptr %base.at
  %pointer = getelementptr i8, ptr %base, i64 %offset
  %pointer.at = getelementptr ptr, ptr %pointers, i64 %slot
  store ptr %pointer, ptr %pointer.at
  %next_slot = add i64 %slot, 1
  %more_slots = icmp ult i64 %next_slot, %count
  br i1 %more_slots, label %locate, label %run
run:
  %status = call i32 %kernel(ptr %pointers, ptr %sizes, ptr %context)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %succeeded, label %failed
succeeded:
  %next_call = add i64 %call, 1
  %more_calls = icmp ult i64 %next_call, {len(calls)}
  br i1 %more_calls, label %prepare, label %done
failed:
  %step = extractvalue %Call %row, 3
  %scaled = mul i32 %step, {STATUS_LIMIT}
  %code = or i32 %scaled, %status
  ret i32 %code
done:
  ret i32 0
}}

{declarations}
"""
