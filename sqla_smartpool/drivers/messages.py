"""Parts of the messages with which Postgres and its poolers turn a connect away for the moment.

libpq gives no SQLSTATE on connect, and the server translates what it says. Any other refusal is
taken for a refused login, so a language that is missing here costs a wait and never an account.
"""

FULL = {
    "en": ["too many clients", "too many connections", "connection slots are reserved"],
    "de": ["zu viele Verbindungen", "verbleibenden Verbindungen"],
    "es": ["demasiados clientes", "demasiadas conexiones", "conexiones restantes"],
    "fr": ["trop de clients", "trop de connexions", "connexions restants"],
    "it": ["troppi client", "troppe connessioni", "rimanenti slot"],
    "ja": ["多すぎます", "残りの接続スロット"],
    "ka": ["ბევრი კლიენტია", "ბევრი კავშირი"],
    "ko": ["초과했습니다", "남은 연결 슬롯"],
    "ru": ["слишком много клиентов", "слишком много подключений", "оставшиеся слоты"],
    "sv": ["för många klienter", "för många uppkopplingar", "resterande anslutningsslottar"],
    "uk": ["забагато клієнтів", "багато підключень", "слоти підключень"],
    "zh": ["太多", "已保留的连接"],
    "PgBouncer": ["no more connections allowed", "client connections exceeded"],
    "Supavisor": ["max client connections reached", "max clients reached", "EMAXCONN"],
    "Neon": ["failed to acquire permit to connect", "too many database connection attempts"],
}

# The server is starting, recovering or shutting down. Nearly all of these messages begin by
# naming the database system, which no refused login does.
STARTING = {
    "en": ["the database system is"],
    "de": ["das Datenbanksystem"],
    "es": ["el sistema de base"],
    "fr": ["le système de base"],
    "it": ["il database si sta", "il database è in modalità", "il sistema di database"],
    "ja": ["データベースシステムは"],
    "ka": ["მონაცემთა ბაზის სისტემ"],
    "ko": ["데이터베이스 시스템"],
    "ru": ["система баз данных", "система БД"],
    "sv": ["databassystemet"],
    "uk": ["система бази даних"],
    "zh": ["数据库系统"],
}

# A pooler can't reach its server, or the server went away in the middle of the login.
DOWN = {
    "en": ["terminating connection"],
    "PgBouncer": [
        "server login has been failing",
        "cannot connect to server",
        "server conn crashed",
        "server shutting down",
        "_timeout",
    ],
    "Neon": ["couldn't connect to compute node"],
}

# The driver's own words for a login that can't work, and a pooler's when it passes one on.
LOGIN = {
    "en": ["authentication failed", "no password supplied", "certificate verify failed"],
}
BAD_SETTING = {"en": ["invalid value", "invalid connection option", "does not exist"]}
