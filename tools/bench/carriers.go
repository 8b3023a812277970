package main

import (
	"fmt"

	"github.com/sluice-proxy/sluice/test/lab"
	"github.com/sluice-proxy/sluice/tools/bench/internal/results"
)

// carried holds bytes by the carrier that moved them. It is nil for a proxy other than sluice.
type carried map[string]float64

func (e *entrant) carried(t lab.TB) carried {
	if e.flags == nil {
		return nil
	}
	metrics, bytes := e.Node1.Metrics(t), carried{}
	for _, carrier := range []string{"relay", "handoff", "direct"} {
		bytes[carrier] = metrics.Sum("sluice_bytes_total", "carrier="+carrier)
	}
	return bytes
}

func (c carried) since(before carried) carried {
	for carrier := range c {
		c[carrier] -= before[carrier]
	}
	return c
}

// judge lets the run count only if the carrier, when there should be one, moved nine tenths of its bytes.
func (c carried) judge(run *results.Run, carrier string) {
	if carrier == "" {
		return
	}
	total := 0.0
	for _, bytes := range c {
		total += bytes
	}
	run.Carriers = map[string]float64{}
	for name, bytes := range c {
		run.Carriers[name] = bytes / max(total, 1)
	}
	if run.Carriers[carrier] < 0.9 && run.Fault == "" {
		run.Fault = fmt.Sprintf("the carrier should have been %s: %v", carrier, run.Carriers)
	}
}

// carrierOf returns which of sluice's carriers should move the workload's bytes, if any.
func (c contender) carrierOf(w workload) string {
	switch {
	case c.rival, w.name == otherTraffic.name:
		return ""
	case w.short:
		return c.short
	}
	return c.lasting
}
