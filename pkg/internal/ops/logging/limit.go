package logging

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

const (
	// A message may come in a burst, as when one file has many faults. After that
	// it is written once a second.
	messageBurst = 50
	messageEvery = time.Second
	// maxMessages is several times the number of messages in the program. Only a
	// library that formats values into its messages can reach it.
	maxMessages = 1024
)

// limited drops a message that repeats too fast. The next line that it lets
// through says how many were dropped.
type limited struct {
	slog.Handler
	limits *limits
}

func (l limited) Handle(ctx context.Context, record slog.Record) error {
	if record.Level > levelFlows {
		suppressed, ok := l.limits.admit(record.Message, record.Time)
		if !ok {
			return nil
		}
		if suppressed > 0 {
			record = record.Clone()
			record.AddAttrs(slog.Int("suppressed", suppressed))
		}
	}
	return l.Handler.Handle(ctx, record)
}

func (l limited) WithAttrs(attrs []slog.Attr) slog.Handler {
	return limited{Handler: l.Handler.WithAttrs(attrs), limits: l.limits}
}

func (l limited) WithGroup(name string) slog.Handler {
	return limited{Handler: l.Handler.WithGroup(name), limits: l.limits}
}

// limits holds one budget for each message.
type limits struct {
	mu      sync.Mutex
	budgets map[string]*budget
}

type budget struct {
	tokens     *rate.Limiter
	suppressed int
}

func (l *limits) admit(message string, now time.Time) (suppressed int, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	b := l.budget(message)
	if !b.tokens.AllowN(now, 1) {
		b.suppressed++
		return 0, false
	}
	suppressed, b.suppressed = b.suppressed, 0
	return suppressed, true
}

// budget returns the message's own budget. Once the table is full, new messages
// share one.
func (l *limits) budget(message string) *budget {
	if b := l.budgets[message]; b != nil {
		return b
	}
	if len(l.budgets) >= maxMessages {
		message = ""
	}
	if l.budgets == nil {
		l.budgets = map[string]*budget{}
	}
	if l.budgets[message] == nil {
		l.budgets[message] = &budget{tokens: rate.NewLimiter(rate.Every(messageEvery), messageBurst)}
	}
	return l.budgets[message]
}
