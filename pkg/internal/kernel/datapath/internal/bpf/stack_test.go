package bpf

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/cilium/ebpf/asm"
)

const (
	// The kernel allows a chain of calls 512 bytes of stack and 8 frames. The budget leaves room for one small function.
	stackBudget, frameBudget = 480, 7
	// Linux 6.1 rounds each frame up to this, and counts it even for a function that uses no stack.
	frameUnit = 32
)

type function struct {
	stack   int
	callees []string
}

// functionsOf finds each function's frame size from the offsets that it uses with the frame pointer.
func functionsOf(instructions asm.Instructions) map[string]*function {
	functions := map[string]*function{}
	var current *function
	// copies holds the registers that have been set to the frame pointer, and are about to get an offset.
	copies := map[asm.Register]bool{}
	for _, ins := range instructions {
		if name := ins.Symbol(); name != "" {
			current = new(function)
			functions[name] = current
		}
		class := ins.OpCode.Class()
		switch {
		case ins.IsFunctionReference():
			current.callees = append(current.callees, ins.Reference())
		case class.IsLoad() && ins.Src == asm.RFP, class.IsStore() && ins.Dst == asm.RFP:
			current.stack = max(current.stack, -int(ins.Offset))
		case class.IsALU():
			if copies[ins.Dst] && ins.OpCode == asm.Add.Op(asm.ImmSource) {
				current.stack = max(current.stack, -int(ins.Constant))
			}
			copies[ins.Dst] = ins.OpCode == asm.Mov.Op(asm.RegSource) && ins.Src == asm.RFP
		}
	}
	return functions
}

type chain struct {
	stack, frames int
	text          string
}

// chainsFrom lists every chain of calls that begins with the function.
func chainsFrom(name string, functions map[string]*function) []chain {
	own := max((functions[name].stack+frameUnit-1)/frameUnit, 1) * frameUnit
	head := chain{own, 1, fmt.Sprintf("%s (%d)", name, functions[name].stack)}
	var chains []chain
	for _, callee := range slices.Compact(slices.Sorted(slices.Values(functions[name].callees))) {
		for _, tail := range chainsFrom(callee, functions) {
			chains = append(chains, chain{own + tail.stack, 1 + tail.frames, head.text + " > " + tail.text})
		}
	}
	if chains == nil {
		return []chain{head}
	}
	return chains
}

// A newer kernel accepts more than Linux 6.1 does, so loading the programs here would not show an overrun.
// Run this with -v to see the depth of each chain.
func TestStackDepth(t *testing.T) {
	spec, err := LoadC()
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range slices.Sorted(maps.Keys(spec.Programs)) {
		chains := chainsFrom(name, functionsOf(spec.Programs[name].Instructions))
		slices.SortStableFunc(chains, func(a, b chain) int { return b.stack - a.stack })
		for _, c := range chains {
			report := t.Logf
			if c.stack > stackBudget || c.frames > frameBudget {
				report = t.Errorf
			}
			report("%d bytes in %d frames: %s", c.stack, c.frames, c.text)
		}
	}
}
