package results

import (
	"maps"
	"slices"
)

// Target is a promise that one contender is some times as good as another.
type Target struct {
	Title string `json:"title"`
	Table string `json:"table"`
	// Measure is the table's first when empty.
	Measure   string  `json:"measure,omitempty"`
	Contender string  `json:"contender"`
	Against   string  `json:"against"`
	AtLeast   float64 `json:"atLeast"`
}

// spread sums up some samples.
type spread struct {
	median, least, most float64
	count               int
}

func spreadOf(samples []float64) spread {
	n := len(samples)
	if n == 0 {
		return spread{}
	}
	sorted := slices.Sorted(slices.Values(samples))
	return spread{median: (sorted[(n-1)/2] + sorted[n/2]) / 2, least: sorted[0], most: sorted[n-1], count: n}
}

// byRound returns the values of the runs that count.
func (t *Table) byRound(contender string, measure Measure) map[int]float64 {
	values := map[int]float64{}
	for _, run := range t.Runs {
		if value, ok := run.Values[measure.Name]; ok && run.Contender == contender && run.Fault == "" {
			values[run.Round] = value
		}
	}
	return values
}

func (t *Table) spread(contender string, measure Measure) spread {
	return spreadOf(slices.Collect(maps.Values(t.byRound(contender, measure))))
}

// advantage is how many times as good the contender is. It compares runs of one
// round, which met the machine in much the same state.
func (t *Table) advantage(contender, against string, measure Measure) spread {
	if measure.LowerIsBetter {
		contender, against = against, contender
	}
	var ratios []float64
	below := t.byRound(against, measure)
	for round, above := range t.byRound(contender, measure) {
		if below[round] > 0 {
			ratios = append(ratios, above/below[round])
		}
	}
	return spreadOf(ratios)
}

// reached has no samples when the run left out what the target is about.
func (r *Results) reached(target Target) spread {
	if table := r.table(target.Table); table != nil {
		for _, measure := range table.Measures {
			if target.Measure == "" || target.Measure == measure.Name {
				return table.advantage(target.Contender, target.Against, measure)
			}
		}
	}
	return spread{}
}

// carriers returns the mean share of each carrier in a contender's runs that count.
func (t *Table) carriers(contender string) map[string]float64 {
	shares, runs := map[string]float64{}, 0.0
	for _, run := range t.Runs {
		if run.Contender == contender && run.Fault == "" {
			runs++
			for carrier, share := range run.Carriers {
				shares[carrier] += share
			}
		}
	}
	for carrier := range shares {
		shares[carrier] /= runs
	}
	return shares
}
