package contract

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// DNSMode says how much the relay does for the ports that carry DNS. It is a
// pflag.Value.
type DNSMode string

// The modes. The zero value acts as DNSOff.
const (
	// DNSOff tries no suffixes.
	DNSOff DNSMode = "off"
	// DNSRetry tries the client's suffixes on a name that does not exist.
	DNSRetry DNSMode = "retry"
	// DNSShortcut also finishes a search walk that a pod has begun.
	DNSShortcut DNSMode = "shortcut"
)

// On reports whether the relay searches suffixes in this mode.
func (m DNSMode) On() bool { return m == DNSRetry || m == DNSShortcut }

func (m DNSMode) String() string { return string(m) }

// Type names the flag's value in help text.
func (DNSMode) Type() string { return "mode" }

// Set parses a mode.
func (m *DNSMode) Set(text string) error {
	if mode := DNSMode(text); mode.On() || mode == DNSOff {
		*m = mode
		return nil
	}
	return errors.New("must be retry, shortcut or off")
}

// DNSConfig sets up the relay's DNS handling. Names may end in a dot.
type DNSConfig struct {
	Mode          DNSMode
	Cache         bool
	ClusterDomain string
	// DomainGiven is true if the operator named the domain, so that no other may be learnt.
	DomainGiven bool
	// AllSuffixes lets retries try the node's and the pod's suffixes on names of several labels too.
	AllSuffixes bool
	// NodeSuffixes is the node's search list, which the kubelet gives to pods.
	NodeSuffixes []string
	// DefaultNamespace stands in for the namespace of a client that is no known
	// pod. When it is empty, none is guessed.
	DefaultNamespace string
}

// On reports whether the relay reads DNS at all.
func (c DNSConfig) On() bool { return c.Mode.On() || c.Cache }

// Suffixes returns the search list of a client in the namespace, which may be
// empty, followed by own. The names are lower case, distinct and without a final
// dot. Those that are not valid are left out.
func (c DNSConfig) Suffixes(namespace string, own ...string) []string {
	var suffixes []string
	if namespace != "" {
		suffixes = append(suffixes, namespace+".svc."+c.ClusterDomain)
	}
	suffixes = append(suffixes, "svc."+c.ClusterDomain, c.ClusterDomain)
	return CleanSuffixes(slices.Concat(suffixes, c.NodeSuffixes, own))
}

// CleanSuffixes returns the valid names of a search list, each once, in lower
// case and without a final dot.
func CleanSuffixes(suffixes []string) []string {
	var clean []string
	for _, suffix := range suffixes {
		if CheckDomain(suffix) != nil {
			continue
		}
		suffix = strings.ToLower(strings.TrimSuffix(suffix, "."))
		if !slices.Contains(clean, suffix) {
			clean = append(clean, suffix)
		}
	}
	return clean
}

// CheckDomain returns an error that says why name cannot be a search suffix, or nil if it can.
func CheckDomain(name string) error {
	name = strings.TrimSuffix(name, ".")
	if len(name) > 253 {
		return errors.New("a domain has at most 253 characters")
	}
	for label := range strings.SplitSeq(name, ".") {
		if len(label) == 0 || len(label) > 63 {
			return errors.New("each label of a domain has 1 to 63 characters")
		}
		for _, c := range label {
			if !isDomainCharacter(c) {
				return fmt.Errorf("a domain has letters, digits, '-' and '_', not %q", c)
			}
		}
	}
	return nil
}

func isDomainCharacter(c rune) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || c == '-' || c == '_'
}

// DNSStats counts since the relay was made.
type DNSStats struct {
	// Queries counts the messages that the relay parsed and tracked. It forwards two other kinds untouched: Opaque
	// counts those that are signed, unparsable or not one plain question, and Overflow those that came while too many
	// queries were pending.
	Queries, Opaque, Overflow uint64
	// Retries and Shortcuts count the two kinds of search walk.
	Retries, Shortcuts DNSWalks
	// Probes are the queries that walks sent to endpoints.
	Probes uint64
	// Hedges counts the copies of unanswered queries that were sent to another endpoint, and HedgesWon the times that
	// such an endpoint answered first.
	Hedges, HedgesWon uint64
	// Unanswered counts the queries that no endpoint answered.
	Unanswered uint64
	// CacheHits leaves out the queries that eBPF answered.
	CacheHits, CacheMisses uint64
	// Latency is the time from first sending a question to an endpoint until a reply comes.
	Latency DNSLatency
	// Pending and CacheEntries are gauges.
	Pending, CacheEntries int
}

// DNSLatencyBounds returns the upper bounds of all but the last of DNSLatency.Counts.
func DNSLatencyBounds() [14]time.Duration {
	const us, ms = time.Microsecond, time.Millisecond
	return [...]time.Duration{
		250 * us, 500 * us, ms, 2500 * us, 5 * ms, 10 * ms, 25 * ms, 50 * ms, 100 * ms, 250 * ms, 500 * ms,
		1000 * ms, 2500 * ms, 5000 * ms,
	}
}

// DNSLatency is a histogram. Its counts are not cumulative.
type DNSLatency struct {
	Counts [15]uint64
	Sum    time.Duration
}

// DNSWalks counts search walks by how they ended.
type DNSWalks struct {
	// Found: a name exists. Absent: none does. Failed: an error or a timeout.
	Found, Absent, Failed uint64
}
