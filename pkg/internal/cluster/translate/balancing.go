package translate

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

const (
	longestSlowStart = time.Hour
	// Linux gives up on a connect() after about two minutes.
	longestHold = 10 * time.Minute
)

// ipvsSchedulers are the names that IPVS has for the same algorithms. sluice's are always weighted.
var ipvsSchedulers = map[string]model.Algorithm{
	"rr": model.RoundRobin, "wrr": model.RoundRobin, "lc": model.LeastConnection, "wlc": model.LeastConnection,
	"sh": model.SourceHash, "mh": model.SourceHash,
}

// ErrAlgorithm says which names ParseAlgorithm takes.
var ErrAlgorithm = errors.New("not random, round-robin (rr), least-connection (lc) or source-hash (sh, mh)")

// ParseAlgorithm reads an algorithm's name, or the name that IPVS has for it.
func ParseAlgorithm(text string) (model.Algorithm, error) {
	text = strings.ToLower(text)
	if number := slices.Index(model.AlgorithmNames(), text); number >= 0 {
		return model.Algorithm(number), nil
	}
	if algorithm, known := ipvsSchedulers[text]; known {
		return algorithm, nil
	}
	return model.Random, ErrAlgorithm
}

func durationUpTo(longest time.Duration) func(string) (time.Duration, error) {
	return func(text string) (time.Duration, error) {
		duration, err := time.ParseDuration(text)
		if err != nil || duration < 0 || duration > longest {
			return 0, fmt.Errorf("not a duration such as 30s, from 0s to %.0fm", longest.Minutes())
		}
		return duration, nil
	}
}

func parseProxyVersion(text string) (model.ProxyVersion, error) {
	if number := slices.Index([]string{"v1", "v2"}, strings.ToLower(text)); number >= 0 {
		return model.ProxyVersion(number + 1), nil
	}
	return 0, errors.New("not v1 or v2")
}

func parseWeight(text string) (uint16, error) {
	weight, err := strconv.ParseUint(text, 10, 16)
	if err != nil {
		return 0, errors.New("not a whole number from 0 to 65535")
	}
	return uint16(weight), nil
}

// readAnnotation sets value, unless the annotation is absent or wrong.
func readAnnotation[T model.Algorithm | model.ProxyVersion | time.Duration | uint16](
	value *T, name, text string, parse func(string) (T, error),
) error {
	text = strings.TrimSpace(text)
	if text == "" {
		return nil
	}
	parsed, err := parse(text)
	if err != nil {
		return fmt.Errorf("annotation %s is %.*q, %w", name, maxQuoted, text, err)
	}
	*value = parsed
	return nil
}

// readBalancing returns what a Service's annotations ask for. A wrong annotation leaves its default and gives an error.
// The slice also holds a nil for each of the others.
func readBalancing(texts *object.Balancing, fallback model.Algorithm) (model.Balancing, []error) {
	b := model.Balancing{Algorithm: fallback}
	if texts == nil {
		return b, nil
	}
	faults := []error{
		readAnnotation(&b.Algorithm, object.AlgorithmAnnotation, texts.Algorithm, ParseAlgorithm),
		readAnnotation(&b.SlowStart, object.SlowStartAnnotation, texts.SlowStart, durationUpTo(longestSlowStart)),
		readAnnotation(&b.Hold, object.HoldAnnotation, texts.Hold, durationUpTo(longestHold)),
		readAnnotation(&b.Proxy, object.ProxyAnnotation, texts.Proxy, parseProxyVersion),
	}
	return b, faults
}

func readWeight(slice *object.Slice) (uint16, error) {
	weight := uint16(model.DefaultWeight)
	if err := readAnnotation(&weight, object.WeightAnnotation, slice.Weight, parseWeight); err != nil {
		return weight, fmt.Errorf("EndpointSlice %s: %w", slice.Name, err)
	}
	return weight, nil
}

// CheckBalancing says what is wrong with the balancing annotations of a Service and of its slices.
func CheckBalancing(service *object.Service, from []*object.Slice) error {
	_, faults := readBalancing(service.Balancing, model.Random)
	var ofSlices error
	for _, slice := range from {
		_, err := readWeight(slice)
		ofSlices = cmp.Or(ofSlices, err)
	}
	var messages []string
	for _, fault := range append(faults, ofSlices) {
		if fault != nil {
			messages = append(messages, fault.Error())
		}
	}
	if messages == nil {
		return nil
	}
	return errors.New(strings.Join(messages, "; ") + "; the default applies")
}

// balancingOf drops the options that cannot apply to a port: holds and PROXY headers work only for TCP.
func (v *View) balancingOf(protocol model.Protocol, asked model.Balancing) model.Balancing {
	if protocol != model.TCP {
		asked.Hold, asked.Proxy = 0, 0
	}
	// The Node's annotation sluice/lane=direct keeps flows out of Go, so nothing can be held. The PROXY header stays,
	// because an endpoint that expects one would take the client's own first bytes for it.
	if v.direct {
		asked.Hold = 0
	}
	return asked
}
